// A block's share of a row of logits: 8 tokens for each thread, in registers.
#pragma once

#include "device.h"

namespace draftwire {

constexpr int kThreadTokens = 8, kChunkTokens = kThreads * kThreadTokens;
constexpr int kMostSplits = kThreads;  // so that one block can combine a row, a thread for each chunk
constexpr int kMostTop = 20;

// What the blocks of a row leave for the next launch.
struct RowScratch {
  Weight histograms[kLevels][kBins];
  Search searches[kLevels];  // the state of the search as each level began
  Scored peaks[kMostSplits], samples[kMostSplits];
  float largest[kMostSplits], masses[kMostSplits];  // a chunk's sum of exp(value - largest)
  Scored tops[kMostSplits][kMostTop];
  int32_t choice;  // negative unless the walk reached this row, and it has a token
};

struct Values {
  float at[kThreadTokens];
};

struct alignas(16) Wide {
  uint32_t words[4];
};

struct Chunk {
  const Problem& problem;
  const int splits, logit_row, split, row;
  const int first_token;  // the first of this thread's tokens
  const Request& request;
  RowScratch& scratch;

  DW_FUNCTION Chunk(const Problem& whole, RowScratch* scratches, int splits_of_a_row, int block)
      : problem(whole),
        splits(splits_of_a_row),
        logit_row(block / splits),
        split(block % splits),
        row(row_of(whole, logit_row)),
        first_token(split * kChunkTokens + threadIdx.x * kThreadTokens),
        request(whole.requests[whole.rows[row].request]),
        scratch(scratches[logit_row]) {}

  // Loads this thread's logits. Tokens past the vocabulary get minus infinity.
  DW_FUNCTION Values raw() const {
    Values values;
    const int64_t index = logit_row * problem.row_stride + first_token;
    const bool is_float32 = problem.data_type == kFloat32;
    const uintptr_t address = reinterpret_cast<uintptr_t>(problem.logits) + index * (is_float32 ? 4 : 2);
    if (address % sizeof(Wide) || first_token + kThreadTokens > problem.vocabulary) {
      DW_UNROLL for (int i = 0; i < kThreadTokens; ++i)
        values.at[i] = first_token + i < problem.vocabulary ? read_logit(problem, index + i) : -INFINITY;
    } else if (is_float32) {
      const Wide* source = reinterpret_cast<const Wide*>(static_cast<const float*>(problem.logits) + index);
      const Wide halves[2] = {source[0], source[1]};
      DW_UNROLL for (int i = 0; i < kThreadTokens; ++i) values.at[i] = same_bits<float>(halves[i / 4].words[i % 4]);
    } else {
      const Wide wide = *reinterpret_cast<const Wide*>(static_cast<const uint16_t*>(problem.logits) + index);
      DW_UNROLL for (int i = 0; i < kThreadTokens; ++i)
        values.at[i] = widen(problem.data_type, wide.words[i / 2] >> 16 * (i % 2) & 0xFFFF);
    }
    return values;
  }

  // Each launch adjusts the logits again, which moves fewer bytes than keeping them in float32 would.
  DW_FUNCTION Values adjusted() const {
    Values values = raw();
    if (problem.rows[row].mask >= 0 && first_token < problem.vocabulary) {
      const uint8_t* mask = problem.masks + problem.rows[row].mask + first_token / 8;
      DW_UNROLL for (int i = 0; i < kThreadTokens; ++i)
        if (!allowed_by(mask, i)) values.at[i] = -INFINITY;
    }
    if (request.entries == 0) return values;
    __shared__ float staged[kThreadTokens][kThreads];
    DW_UNROLL for (int i = 0; i < kThreadTokens; ++i) staged[i][threadIdx.x] = values.at[i];
    __syncthreads();
    for (int i = threadIdx.x; i < request.entries; i += kThreads) {
      const Entry entry = problem.entries[request.first_entry + i];
      if (entry.token / kChunkTokens != split) continue;
      float& logit = staged[entry.token % kThreadTokens][entry.token % kChunkTokens / kThreadTokens];
      logit = adjust(problem, request, row, entry, logit);
    }
    __syncthreads();
    DW_UNROLL for (int i = 0; i < kThreadTokens; ++i) values.at[i] = staged[i][threadIdx.x];
    return values;
  }

  DW_FUNCTION Scored peak_of(const Values& values) const {
    Scored peak = nothing();
    DW_UNROLL for (int i = 0; i < kThreadTokens; ++i) peak = higher_peak(peak, values.at[i], first_token + i);
    return block_best(peak);
  }

  DW_FUNCTION Scored best_of_row(const Scored* of_chunks) const {
    return block_best(int(threadIdx.x) < splits ? of_chunks[threadIdx.x] : nothing());
  }

  DW_FUNCTION Scored row_peak() const { return checked(best_of_row(scratch.peaks)); }

  // Every block of a row reads the last launch's histogram, and comes to the same answer.
  DW_FUNCTION Search search_before(int next_level) const {
    int level = next_level - 1;
    while (level >= 0 && !uses_level(request, level)) --level;
    if (level < 0) return {0, 0, 0, 0};
    __shared__ Search result;
    const Search search = scratch.searches[level];
    const uint32_t bin = kBins - 1 - threadIdx.x;
    const Weight bin_weight = scratch.histograms[level][bin];
    const Scan scan = block_scan(bin_weight);
    const Weight above = search.above + scan.before, allowance = allowance_at(request, search, level, scan.total);
    if (above < allowance && (above + bin_weight >= allowance || bin == 0))
      result = narrowed(search, level, bin, above, allowance);
    __syncthreads();
    return result;
  }

  template <class Keeper>
  DW_FUNCTION void sample(const Values& values, float peak, Keeper& keeper) const {
    const uint32_t floor = search_before(kLevels).floor;
    DW_UNROLL for (int i = 0; i < kThreadTokens; i += 4)
      sample_quad(request, problem.rows[row].position, (first_token + i) / 4, values.at + i, peak, floor, keeper);
  }
};

static_assert(kBins == kThreads, "a thread takes a bin");

}  // namespace draftwire
