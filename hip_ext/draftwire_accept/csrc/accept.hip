// Batched acceptance on a GPU. Each row is split into chunks of 2,048 tokens with a block for each,
// so that one request's window fills the chip. Blocks meet only between launches: none waits for
// another. Nothing here allocates or synchronises, so a graph can capture it.
#include "chunk.h"

namespace draftwire {
namespace {

struct Arguments {
  Problem problem;
  RowScratch* scratches;
  Ending* endings;  // [request_count]; null when ranking
  Scored* tops;     // [logit_rows, 1 + top_count]: the token that the row chose, then its best
  int32_t splits, level;

  DW_FUNCTION Chunk chunk(int block) const { return Chunk(problem, scratches, splits, block); }
  DW_FUNCTION Chunk whole_row(int logit_row) const { return chunk(logit_row * splits); }
};

__global__ void __launch_bounds__(kThreads) find_peaks(const Arguments arguments) {
  const Chunk chunk = arguments.chunk(blockIdx.x);
  const Scored peak = chunk.peak_of(chunk.adjusted());
  if (threadIdx.x == 0) chunk.scratch.peaks[chunk.split] = peak;
  if (chunk.split != 0) return;
  if (threadIdx.x == 0) chunk.scratch.choice = -1;
  for (int level = 0; level < kLevels; ++level)
    if (uses_level(chunk.request, level)) chunk.scratch.histograms[level][threadIdx.x] = 0;
}

__global__ void __launch_bounds__(kThreads) search_level(const Arguments arguments) {
  const Chunk chunk = arguments.chunk(blockIdx.x);
  const int level = arguments.level;
  if (!uses_level(chunk.request, level)) return;
  const Scored peak = chunk.row_peak();
  if (peak.token < 0) return;
  const Search search = chunk.search_before(level);
  if (chunk.split == 0 && threadIdx.x == 0) chunk.scratch.searches[level] = search;

  __shared__ Weight bins[kBins];
  bins[threadIdx.x] = 0;
  const Values values = chunk.adjusted();
  __syncthreads();
  DW_UNROLL for (int i = 0; i < kThreadTokens; ++i) {
    const uint32_t key = order_key(values.at[i]);
    if (!still_searched(search, level, key)) continue;
    const Weight weight = weight_of(chunk.request, level, values.at[i], peak.score);
    if (weight) atomicAdd(&bins[key >> shift_of(level) & 255], weight);
  }
  __syncthreads();
  if (bins[threadIdx.x]) atomicAdd(&chunk.scratch.histograms[level][threadIdx.x], bins[threadIdx.x]);
}

__global__ void __launch_bounds__(kThreads) sample_chunks(const Arguments arguments) {
  const Chunk chunk = arguments.chunk(blockIdx.x);
  if (chunk.request.temperature == 0) return;
  const Scored peak = chunk.row_peak();
  if (peak.token < 0) return;
  KeepBest keeper{nothing()};
  chunk.sample(chunk.adjusted(), peak.score, keeper);
  const Scored best = block_best(keeper.best);
  if (threadIdx.x == 0) chunk.scratch.samples[chunk.split] = best;
}

// Walks the trees, with a block for each request. Its threads walk in step, and combine the chunks of
// each row that they reach.
__global__ void __launch_bounds__(kThreads) walk_windows(const Arguments arguments) {
  const Request& request = arguments.problem.requests[blockIdx.x];
  const Ending ending = walk(arguments.problem, request, [&](int row) {
    const Chunk whole = arguments.whole_row(row);
    int32_t choice = whole.row_peak().token;
    if (choice >= 0 && request.temperature > 0) choice = whole.best_of_row(whole.scratch.samples).token;
    if (threadIdx.x == 0) whole.scratch.choice = choice;
    return choice;
  });
  if (threadIdx.x == 0) arguments.endings[blockIdx.x] = ending;
}

struct KeepAll {
  Values scores;
  float temperature;
  DW_FUNCTION float bar() const { return -INFINITY; }
  DW_FUNCTION void offer(Scored candidate) {
    DW_UNROLL for (int i = 0; i < kThreadTokens; ++i)  // a computed index would move `scores` to scratch memory
      scores.at[i] = i == candidate.token % kThreadTokens ? candidate.score * temperature : scores.at[i];
  }
};

DW_FUNCTION bool is_summarised(const Arguments& arguments, const Chunk& chunk) {
  return !arguments.endings || (chunk.request.wants_logprobs && chunk.scratch.choice >= 0);
}

// Finds a chunk's softmax mass and its best tokens. These are of the raw logits for logprobs, and of
// the final scores for ranking.
__global__ void __launch_bounds__(kThreads) summarise_chunks(const Arguments arguments) {
  const Chunk chunk = arguments.chunk(blockIdx.x);
  if (!is_summarised(arguments, chunk)) return;
  Values values = arguments.endings ? chunk.raw() : chunk.adjusted();
  KeepAll kept{values, chunk.request.temperature};
  if (!arguments.endings) {
    const Scored peak = chunk.row_peak();
    const bool is_sampled = peak.token >= 0 && kept.temperature > 0;
    DW_UNROLL for (int i = 0; i < kThreadTokens; ++i) kept.scores.at[i] = -INFINITY;
    if (is_sampled) chunk.sample(values, peak.score, kept);
    DW_UNROLL for (int i = 0; i < kThreadTokens; ++i) {
      values.at[i] = peak.token >= 0 ? values.at[i] - peak.score : -INFINITY;
      if (!is_sampled) kept.scores.at[i] = values.at[i];
    }
  }
  const float largest = chunk.peak_of(values).score;
  float mass = 0;
  DW_UNROLL for (int i = 0; i < kThreadTokens; ++i) mass += largest > -INFINITY ? expf(values.at[i] - largest) : 0;
  mass = block_sum(mass);
  if (threadIdx.x == 0) chunk.scratch.largest[chunk.split] = largest, chunk.scratch.masses[chunk.split] = mass;

  Scored last{INFINITY, -1};
  for (int place = 0; place < arguments.problem.top_count; ++place) {
    Scored next = nothing();
    DW_UNROLL for (int i = 0; i < kThreadTokens; ++i) {
      const Scored candidate{kept.scores.at[i], chunk.first_token + i};
      const bool is_behind =
          candidate.score < last.score || (candidate.score == last.score && candidate.token > last.token);
      if (is_behind && candidate.token < arguments.problem.vocabulary) next = better(next, candidate);
    }
    last = block_best(next);
    if (threadIdx.x == 0) chunk.scratch.tops[chunk.split][place] = last;
  }
}

// Merges the chunks' best tokens, with a block for each row and a thread for each chunk's sorted list.
__global__ void __launch_bounds__(kThreads) merge_summaries(const Arguments arguments) {
  const Problem& problem = arguments.problem;
  const Chunk whole = arguments.whole_row(blockIdx.x);
  if (!is_summarised(arguments, whole)) return;
  const RowScratch& scratch = whole.scratch;
  const bool has_chunk = int(threadIdx.x) < whole.splits;
  const float chunk_max = has_chunk ? scratch.largest[threadIdx.x] : -INFINITY;
  const float largest = block_best({chunk_max, 0}).score;
  const float log_mass =
      logf(block_sum(chunk_max > -INFINITY ? scratch.masses[threadIdx.x] * expf(chunk_max - largest) : 0));

  Scored* out = arguments.tops + int64_t{whole.logit_row} * (1 + problem.top_count);
  if (threadIdx.x == 0 && arguments.endings) {
    const float logit = read_logit(problem, whole.logit_row * problem.row_stride + scratch.choice);
    out[0] = {logit - largest - log_mass, scratch.choice};
  }
  for (int place = 0, taken = 0; place < problem.top_count; ++place) {
    const Scored head = has_chunk ? scratch.tops[threadIdx.x][taken] : nothing();
    const Scored best = block_best(head);
    taken += best.token == head.token;
    if (threadIdx.x == 0) out[1 + place] = {best.score - largest - log_mass, best.token};
  }
}

}  // namespace

DW_EXPORT int64_t dw_scratch_bytes(int32_t logit_rows) { return int64_t{logit_rows} * sizeof(RowScratch); }

// Accepts guesses, or ranks candidates if `endings` is null. `problem` is on the host. All that it points
// to, and the other buffers, are on the device. Returns a hipError_t.
DW_EXPORT int dw_select(const Problem* problem, void* scratch, Ending* endings, Scored* tops, hipStream_t stream) {
  const int splits = (problem->vocabulary + kChunkTokens - 1) / kChunkTokens;
  if (splits > kMostSplits || problem->top_count > kMostTop) return hipErrorInvalidValue;
  Arguments arguments{*problem, static_cast<RowScratch*>(scratch), endings, tops, splits, 0};
  const int chunks = problem->logit_rows * splits;
  // Each launch's result is taken directly, because hipGetLastError is sticky in HIP 7.
  hipError_t error = hipSuccess;
  const auto launch = [&](void (*kernel)(Arguments), int blocks) {
    void* pointers[] = {&arguments};
    if (error != hipSuccess) return;
    error = hipLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(kThreads), pointers, 0, stream);
  };

  launch(find_peaks, chunks);
  for (; arguments.level < kLevels; ++arguments.level)
    if (problem->features & (arguments.level < kFilterLevels ? Problem::kTopK : Problem::kTopP))
      launch(search_level, chunks);
  if (endings && problem->features & Problem::kSampling) launch(sample_chunks, chunks);
  if (endings) launch(walk_windows, problem->request_count);
  if (problem->top_count >= 0) {
    launch(summarise_chunks, chunks);
    launch(merge_summaries, problem->logit_rows);
  }
  // torch checks the last error after its next kernel, and would fail on this one in the fallback.
  if (error != hipSuccess) static_cast<void>(hipGetLastError());
  return error;
}

}  // namespace draftwire
