// Acceptance and ranking on the CPU. One thread takes a request, so rows behind a rejected guess
// are never read.
#include <algorithm>
#include <vector>

#include "rule.h"

namespace draftwire {
namespace {

// One row's adjusted logits.
class AdjustedRow {
 public:
  AdjustedRow(const Problem& problem, int logit_row)
      : vocabulary_(problem.vocabulary),
        row_(problem.rows[row_of(problem, logit_row)]),
        request_(problem.requests[row_.request]) {
    static thread_local std::vector<float> memory;
    memory.resize(vocabulary_ + 3);  // noise comes four tokens at a time
    logits_ = memory.data();
    for (int token = 0; token < vocabulary_; ++token)
      logits_[token] = read_logit(problem, logit_row * problem.row_stride + token);
    std::fill_n(logits_ + vocabulary_, 3, -INFINITY);
    for (int token = 0; row_.mask >= 0 && token < vocabulary_; ++token)
      if (!allowed_by(problem.masks + row_.mask, token)) logits_[token] = -INFINITY;
    for (int i = 0; i < request_.entries; ++i) {
      const Entry& entry = problem.entries[request_.first_entry + i];
      logits_[entry.token] = adjust(problem, request_, row_of(problem, logit_row), entry, logits_[entry.token]);
    }
    Scored peak = nothing();
    for (int token = 0; token < vocabulary_; ++token)
      if (!(logits_[token] <= peak.score)) peak = higher_peak(peak, logits_[token], token);
    peak_ = checked(peak);
  }

  // Returns the token that this row chooses, or a Failure.
  int32_t select() const {
    if (peak_.token < 0 || request_.temperature == 0) return peak_.token;
    KeepBest keeper{nothing()};
    sample(keeper);
    return keeper.best.token;
  }

  void rank(Scored* kept, int count) const {
    constexpr float kNegligible = -10;  // these scores only steer guesses, so the far tail can go
    std::fill_n(kept, count, nothing());
    if (peak_.token < 0) return;
    KeepSeveral keeper{kept, count};
    const float temperature = request_.temperature;
    float total = 0;
    for (int token = 0; token < vocabulary_; ++token) {
      const float relative = logits_[token] - peak_.score;
      if (relative > kNegligible) total += expf(relative);
      if (temperature == 0) keeper.offer({relative, token});
    }
    if (temperature > 0) sample(keeper);
    for (int i = 0; i < count; ++i) kept[i].score = kept[i].score * (temperature > 0 ? temperature : 1) - logf(total);
  }

 private:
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

  struct Weighed {
    uint32_t key;
    Weight weight;
  };

  // Returns the lowest key that the filter starting at `first_level` keeps, of those from `floor` up.
  // It is the search of rule.h, but each level reads only the tokens that the one before has left.
  uint32_t filtered(int first_level, uint32_t floor) const {
    static thread_local std::vector<Weighed> memory;
    memory.resize(vocabulary_);
    Weighed* tokens = memory.data();
    int count = 0;
    Weight total = 0;
    for (int token = 0; token < vocabulary_; ++token) {
      const uint32_t key = order_key(logits_[token]);
      if (key < floor) continue;
      const Weight weight = weight_of(request_, first_level, logits_[token], peak_.score);
      tokens[count] = {key, weight};
      count += weight > 0;
      total += weight;
    }
    const Weight allowance = allowance_at(request_, Search{}, first_level, total);
    Weight above = 0;
    for (int level = 0; level < kFilterLevels && count > 1; ++level) {
      const auto bin_of = [level](const Weighed& token) { return token.key >> shift_of(level) & 255; };
      Weight histogram[kBins] = {};
      uint32_t bin = 0;
      for (int i = 0; i < count; ++i) {
        histogram[bin_of(tokens[i])] += tokens[i].weight;
        bin = std::max(bin, bin_of(tokens[i]));
      }
      while (bin > 0 && above + histogram[bin] < allowance) above += histogram[bin--];
      int kept = 0;
      for (int i = 0; i < count; ++i) {
        const Weighed token = tokens[i];
        tokens[kept] = token;
        kept += bin_of(token) == bin;
      }
      count = kept;
    }
    return count ? tokens[0].key : floor;
  }

  template <class Keeper>
  void sample(Keeper& keeper) const {
    uint32_t floor = 0;
    for (int level = 0; level < kLevels; level += kFilterLevels)
      if (uses_level(request_, level)) floor = filtered(level, floor);
    for (int quad = 0; quad * 4 < vocabulary_; ++quad)
      sample_quad(request_, row_.position, quad, logits_ + quad * 4, peak_.score, floor, keeper);
  }

  const int vocabulary_;
  const Row row_;
  const Request request_;
  float* logits_;
  Scored peak_;
};

}  // namespace

DW_EXPORT void dw_accept(const Problem* problem, Ending* endings, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (problem->request_count > 1)
  for (int index = 0; index < problem->request_count; ++index)
    endings[index] =
        walk(*problem, problem->requests[index], [&](int row) { return AdjustedRow(*problem, row).select(); });
}

// ranked is [logit_rows, top_count]: each row's best tokens, with their noisy logprobs.
DW_EXPORT void dw_rank(const Problem* problem, Scored* ranked, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (problem->logit_rows > 1)
  for (int row = 0; row < problem->logit_rows; ++row)
    AdjustedRow(*problem, row).rank(ranked + int64_t{row} * problem->top_count, problem->top_count);
}

DW_EXPORT void dw_philox(const Quad* counter, uint32_t key_low, uint32_t key_high, Quad* out) {
  *out = philox(*counter, key_low, key_high);
}

}  // namespace draftwire
