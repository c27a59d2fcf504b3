// Acceptance and ranking on the CPU. One thread takes a request, so rows behind a rejected guess
// are never read.
#include <algorithm>
#include <vector>

#include "select.h"

namespace draftwire {
namespace {

struct Alone {
  unsigned long long bins[kBins];
  int rank() const { return 0; }
  int size() const { return 1; }
  void sync() const {}
  Scored best(Scored own) const { return own; }
  void add(unsigned long long* counter, unsigned long long amount) const { *counter += amount; }
  unsigned long long* histogram() { return bins; }
};

// Keeps the best `count`, in order. Tokens arrive by rising id, so the lowest wins a tie.
struct KeepSeveral {
  Scored* kept;
  int count;
  float bar() const { return kept[count - 1].score; }
  void offer(Scored candidate) {
    if (!(candidate.score > bar())) return;
    int slot = count - 1;
    for (; slot > 0 && candidate.score > kept[slot - 1].score; --slot) kept[slot] = kept[slot - 1];
    kept[slot] = candidate;
  }
};

float* row_memory(int vocabulary) {
  static thread_local std::vector<float> memory;
  memory.resize(vocabulary);
  return memory.data();
}

void rank_row(const Problem& problem, int row, KeepSeveral keeper) {
  constexpr float kNegligible = -10;  // a fitness only steers guesses, so the far tail can go
  std::fill_n(keeper.kept, keeper.count, nothing());
  Alone team;
  float* logits = row_memory(problem.vocabulary);
  const Scored top = prepare(team, problem, row, logits);
  if (top.token < 0) return;
  const float temperature = problem.requests[problem.rows[row].request].temperature;
  float total = 0;
  for (int token = 0; token < problem.vocabulary; ++token) {
    const float relative = logits[token] - top.score;
    if (relative > kNegligible) total += expf(relative);
    if (temperature == 0) keeper.offer({relative, token});
  }
  if (temperature > 0) sample(team, problem, row, logits, top.score, keeper);
  for (int i = 0; i < keeper.count; ++i)
    keeper.kept[i].score = keeper.kept[i].score * (temperature > 0 ? temperature : 1) - logf(total);
}

}  // namespace

// outcomes is [request_count, 2]; see walk().
DW_EXPORT void dw_accept(const Problem* problem, int32_t* outcomes, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (problem->request_count > 1)
  for (int index = 0; index < problem->request_count; ++index) {
    Alone team;
    float* logits = row_memory(problem->vocabulary);
    walk(*problem, index, [&](int row) { return select_token(team, *problem, row, logits); }, outcomes + 2 * index);
  }
}

// ranked is [row_count, count]: the best tokens of each of `rows`, with their fitness.
DW_EXPORT void dw_rank(const Problem* problem, const int32_t* rows, int row_count, Scored* ranked, int count,
                       int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (row_count > 1)
  for (int i = 0; i < row_count; ++i) {
    Problem shifted = *problem;  // so that the batch's row rows[i] reads the logits' row i
    shifted.row_stride = 0;
    shifted.logits = static_cast<const char*>(problem->logits) +
                     i * problem->row_stride * (problem->data_type == kFloat32 ? 4 : 2);
    rank_row(shifted, rows[i], {ranked + int64_t{i} * count, count});
  }
}

DW_EXPORT void dw_philox(const Quad* counter, uint32_t key_low, uint32_t key_high, Quad* out) {
  *out = philox(*counter, key_low, key_high);
}

}  // namespace draftwire
