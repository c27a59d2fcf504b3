// Chooses one row's token. The HIP kernel and the CPU library both run this code, through a team:
// a block of GPU threads or a single CPU thread. reference.py defines the results.
//
// A Team has rank() and size(), sync(), best(Scored) over all its members, an atomic add(), and
// histogram(), kBins counters that its members share.
#pragma once

#include "layout.h"
#include "noise.h"

namespace draftwire {

constexpr int kBins = 256;

struct Scored {
  float score;
  int32_t token;
};

// The lowest id wins a tie.
DW_FUNCTION Scored better(Scored a, Scored b) {
  return b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a;
}

DW_FUNCTION Scored nothing() { return {-INFINITY, INT32_MAX}; }

template <class To, class From>
DW_FUNCTION To same_bits(From value) {
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

DW_FUNCTION float widen_float16(uint32_t bits) {
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  const uint32_t wide_exponent = exponent == 31 ? 255 : exponent + 112;
  const float magnitude = exponent ? same_bits<float>(wide_exponent << 23 | fraction << 13) : fraction * 0x1p-24f;
  return bits & 0x8000 ? -magnitude : magnitude;
}

DW_FUNCTION float read_logit(const Problem& problem, int64_t index) {
  if (problem.data_type == kFloat32) return static_cast<const float*>(problem.logits)[index];
  const uint32_t bits = static_cast<const uint16_t*>(problem.logits)[index];
  return problem.data_type == kBfloat16 ? same_bits<float>(bits << 16) : widen_float16(bits);
}

// Masks, bias and penalties. A row's history is the committed tokens and its own path.
DW_FUNCTION float adjust(const Problem& problem, const Request& request, int row, const Entry& entry, float logit) {
  const bool too_early = problem.rows[row].position < request.stops_masked_before;
  if (entry.flags & Entry::kBanned || (entry.flags & Entry::kStop && too_early)) return -INFINITY;
  int count = entry.output_count;
  for (int node = row; node != request.first_row; node = problem.rows[node].parent)
    count += problem.rows[node].token == entry.token;
  logit += entry.bias;
  if (count > 0 || entry.flags & Entry::kInPrompt)
    logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
  return logit - (request.frequency_penalty * count + (count > 0 ? request.presence_penalty : 0));
}

// Writes the row's adjusted logits and returns the largest, with a Failure as its token if the
// row has no valid choice.
template <class Team>
DW_FUNCTION Scored prepare(Team& team, const Problem& problem, int row, float* logits) {
  const Request& request = problem.requests[problem.rows[row].request];
  for (int token = team.rank(); token < problem.vocabulary; token += team.size())
    logits[token] = read_logit(problem, row * problem.row_stride + token);
  team.sync();
  for (int i = team.rank(); i < request.entries; i += team.size()) {
    const Entry& entry = problem.entries[request.first_entry + i];
    logits[entry.token] = adjust(problem, request, row, entry, logits[entry.token]);
  }
  team.sync();
  Scored top = nothing();
  for (int token = team.rank(); token < problem.vocabulary; token += team.size())
    if (!(logits[token] <= top.score)) top = better(top, {logits[token] < INFINITY ? logits[token] : INFINITY, token});
  top = team.best(top);
  if (top.score == INFINITY) top.token = kNotFinite;
  if (top.score == -INFINITY) top.token = kAllMasked;
  return top;
}

// Maps floats to integers in the same order. Adding zero makes -0 and +0 one key.
DW_FUNCTION uint32_t order_key(float logit) {
  const uint32_t bits = same_bits<uint32_t>(logit + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// The lowest key, at or above `floor`, for which the keys above it weigh less than limit(total).
// It fixes a byte of that key in each of four passes, so nothing is sorted. Weights are integers,
// so the result does not depend on the order in which threads add them.
template <class Team, class Weigh, class Limit>
DW_FUNCTION uint32_t threshold(Team& team, const float* logits, int vocabulary, uint32_t floor, Weigh weigh,
                               Limit limit) {
  unsigned long long* histogram = team.histogram();
  unsigned long long above = 0, allowed = 0;
  uint32_t found = 0, known = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (int bin = team.rank(); bin < kBins; bin += team.size()) histogram[bin] = 0;
    team.sync();
    for (int token = team.rank(); token < vocabulary; token += team.size()) {
      const uint32_t key = order_key(logits[token]);
      if (key >= floor && (key & known) == found) team.add(&histogram[key >> shift & 255], weigh(logits[token]));
    }
    team.sync();
    if (shift == 24) {
      unsigned long long total = 0;
      for (int bin = 0; bin < kBins; ++bin) total += histogram[bin];
      allowed = limit(total);
    }
    uint32_t bin = kBins - 1;
    while (bin > 0 && above + histogram[bin] < allowed) above += histogram[bin--];
    found |= bin << shift;
    known |= 255u << shift;
    team.sync();
  }
  return found > floor ? found : floor;
}

// The key below which top-k and top-p remove a token.
template <class Team>
DW_FUNCTION uint32_t filter_floor(Team& team, const Request& request, const float* logits, int vocabulary, float peak) {
  uint32_t floor = 0;
  if (request.top_k > 0 && request.top_k < vocabulary)
    floor = threshold(
        team, logits, vocabulary, floor, [](float) { return 1ull; },
        [&](unsigned long long) { return (unsigned long long)request.top_k; });
  if (request.top_p < 1)
    floor = threshold(
        team, logits, vocabulary, floor,
        [&](float logit) {
          const float scaled = (logit - peak) / request.temperature;
          return scaled < -28 ? 0ull : (unsigned long long)(long long)(expf(scaled) * 0x1p40f);
        },
        [&](unsigned long long total) { return (unsigned long long)fmax(1.0, ceil(double(total) * request.top_p)); });
  return floor;
}

// Offers `keeper` the noisy score of each surviving token that could reach keeper.bar().
template <class Team, class Keeper>
DW_FUNCTION void sample(Team& team, const Problem& problem, int row, const float* logits, float peak, Keeper& keeper) {
  const Request& request = problem.requests[problem.rows[row].request];
  const uint32_t floor = filter_floor(team, request, logits, problem.vocabulary, peak);
  for (int quad = team.rank(); quad * 4 < problem.vocabulary; quad += team.size()) {
    const Quad random = random_words(request, problem.rows[row].position, quad);
    for (int i = 0; i < 4; ++i) {
      const int token = quad * 4 + i;
      if (token >= problem.vocabulary || order_key(logits[token]) < floor) continue;
      const float scaled = (logits[token] - peak) / request.temperature;
      if (scaled + gumbel_bound(random.words[i]) < keeper.bar()) continue;
      if (request.min_p > 0 && expf(scaled) < request.min_p) continue;
      keeper.offer({scaled + gumbel(random.words[i]), token});
    }
  }
}

struct KeepBest {
  Scored best;
  DW_FUNCTION float bar() const { return best.score; }
  DW_FUNCTION void offer(Scored candidate) { best = better(best, candidate); }
};

// The row's token, or a Failure. `logits` is working memory for one row.
template <class Team>
DW_FUNCTION int32_t select_token(Team& team, const Problem& problem, int row, float* logits) {
  const Scored top = prepare(team, problem, row, logits);
  if (top.token < 0 || problem.requests[problem.rows[row].request].temperature == 0) return top.token;
  KeepBest keeper{nothing()};
  sample(team, problem, row, logits, top.score, keeper);
  return team.best(keeper.best).token;
}

// Follows the target's choices down a request's window, asking only for the rows that it reaches.
// outcome[0] is the last row reached, counted from the request's first; outcome[1] is its choice.
template <class ChoiceOf>
DW_FUNCTION void walk(const Problem& problem, int index, ChoiceOf choice_of, int32_t* outcome) {
  const Request& request = problem.requests[index];
  int reached = request.first_row, choice = choice_of(reached);
  for (int row = reached + 1; row < request.first_row + request.rows; ++row) {
    if (problem.rows[row].parent != reached || problem.rows[row].token != choice) continue;
    reached = row;
    choice = choice_of(reached);
  }
  outcome[0] = reached - request.first_row;
  outcome[1] = choice;
}

}  // namespace draftwire
