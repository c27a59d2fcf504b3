// The arithmetic of choosing a token, which the GPU kernels and the CPU library share.
// reference.py defines the results.
#pragma once

#include "layout.h"
#include "noise.h"

namespace draftwire {

struct Scored {
  float score;
  int32_t token;
};

// Returns the token with the higher score. The lowest id wins a tie.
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

DW_FUNCTION float widen(int32_t data_type, uint32_t bits) {
  if (data_type == kBfloat16) return same_bits<float>(bits << 16);
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  const uint32_t wide_exponent = exponent == 31 ? 255 : exponent + 112;
  const float magnitude = exponent ? same_bits<float>(wide_exponent << 23 | fraction << 13) : fraction * 0x1p-24f;
  return bits & 0x8000 ? -magnitude : magnitude;
}

DW_FUNCTION float read_logit(const Problem& problem, int64_t index) {
  if (problem.data_type == kFloat32) return static_cast<const float*>(problem.logits)[index];
  return widen(problem.data_type, static_cast<const uint16_t*>(problem.logits)[index]);
}

// The row of the batch that a row of logits belongs to.
DW_FUNCTION int row_of(const Problem& problem, int logit_row) {
  return problem.selection ? problem.selection[logit_row] : logit_row;
}

DW_FUNCTION bool allowed_by(const uint8_t* mask, int token) { return mask[token / 8] >> token % 8 & 1; }

// Applies masks, bias and penalties. A row's history is the committed tokens, then its path in the tree.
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

// NaN counts as infinite, so that it wins and is noticed.
DW_FUNCTION Scored higher_peak(Scored peak, float logit, int token) {
  return logit <= peak.score ? peak : better(peak, {logit < INFINITY ? logit : INFINITY, token});
}

// Returns a row's maximum, with a Failure as its token if the row has no valid choice.
DW_FUNCTION Scored checked(Scored peak) {
  if (peak.score == INFINITY) peak.token = kNotFinite;
  if (peak.score == -INFINITY) peak.token = kAllMasked;
  return peak;
}

// Maps floats to integers in the same order. Adding zero makes -0 and +0 one key.
DW_FUNCTION uint32_t order_key(float logit) {
  const uint32_t bits = same_bits<uint32_t>(logit + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Top-k and top-p each look for the lowest key whose higher keys weigh less than an allowance. A
// level fixes one byte of that key from a histogram, so nothing is sorted. Levels 0 to 3 are top-k's
// and 4 to 7 top-p's. Weights are integers, so the order in which threads add them does not matter.
using Weight = unsigned long long;
constexpr int kBins = 256, kFilterLevels = 4, kLevels = 8;

struct Search {
  Weight above, allowance;
  uint32_t found;  // the bytes that are fixed so far
  uint32_t floor;  // what a finished filter has left
};

DW_FUNCTION int shift_of(int level) { return 24 - 8 * (level % kFilterLevels); }

DW_FUNCTION bool uses_level(const Request& request, int level) {
  return level < kFilterLevels ? request.top_k > 0 : request.top_p < 1;
}

DW_FUNCTION bool still_searched(const Search& search, int level, uint32_t key) {
  return key >= search.floor && uint64_t{key ^ search.found} >> (shift_of(level) + 8) == 0;
}

DW_FUNCTION Weight weight_of(const Request& request, int level, float logit, float peak) {
  if (level < kFilterLevels) return 1;
  const float scaled = (logit - peak) / request.temperature;
  return scaled < -28 ? 0 : Weight((long long)(expf(scaled) * 0x1p40f));
}

DW_FUNCTION Weight allowance_at(const Request& request, const Search& search, int level, Weight total) {
  if (level % kFilterLevels) return search.allowance;
  return level == 0 ? Weight(request.top_k) : Weight(fmax(1.0, ceil(double(total) * request.top_p)));
}

// The search after `level` has chosen `bin`, above which `above` lies in all.
DW_FUNCTION Search narrowed(Search search, int level, uint32_t bin, Weight above, Weight allowance) {
  const uint32_t found = search.found | bin << shift_of(level);
  if (shift_of(level)) return {above, allowance, found, search.floor};
  return {0, 0, 0, found > search.floor ? found : search.floor};
}

// Offers `keeper` the noisy scores of tokens 4 * quad onwards, but not of those that a filter
// removes or that could not reach keeper.bar().
template <class Keeper>
DW_FUNCTION void sample_quad(const Request& request, int position, int quad, const float* logits, float peak,
                             uint32_t floor, Keeper& keeper) {
  bool any = false;
  DW_UNROLL for (int i = 0; i < 4; ++i) any |= logits[i] > -INFINITY && order_key(logits[i]) >= floor;
  if (!any) return;
  const Quad random = random_words(request, position, quad);
  DW_UNROLL for (int i = 0; i < 4; ++i) {
    const float scaled = (logits[i] - peak) / request.temperature;
    if (order_key(logits[i]) < floor || scaled + gumbel_bound(random.words[i]) < keeper.bar()) continue;
    if (request.min_p > 0 && expf(scaled) < request.min_p) continue;
    keeper.offer({scaled + gumbel(random.words[i]), quad * 4 + i});
  }
}

struct KeepBest {
  Scored best;
  DW_FUNCTION float bar() const { return best.score; }
  DW_FUNCTION void offer(Scored candidate) { best = better(best, candidate); }
};

struct Ending {
  int32_t row;  // the last that a walk reached, counted from its request's first
  int32_t choice;
};

// Follows the target's choices down a request's window, asking only for the rows that it reaches.
template <class ChoiceOf>
DW_FUNCTION Ending walk(const Problem& problem, const Request& request, ChoiceOf choice_of) {
  int reached = request.first_row, choice = choice_of(reached);
  for (int row = reached + 1; row < request.first_row + request.rows; ++row) {
    if (problem.rows[row].parent != reached || problem.rows[row].token != choice) continue;
    reached = row;
    choice = choice_of(reached);
  }
  return {reached - request.first_row, choice};
}

}  // namespace draftwire
