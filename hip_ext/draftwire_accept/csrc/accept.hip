// Batched acceptance on AMD GPUs: a block chooses each row's token, then a thread walks each
// request's window. A launch neither allocates nor synchronises, so a graph can capture it.
#include <hip/hip_runtime.h>

#include "select.h"

namespace draftwire {
namespace {

constexpr int kThreads = 256;
constexpr int kSmallestWave = 32;

struct Block {
  Scored* wave_winners;
  unsigned long long* bins;

  DW_FUNCTION int rank() const { return threadIdx.x; }
  DW_FUNCTION int size() const { return kThreads; }
  DW_FUNCTION void sync() const { __syncthreads(); }
  DW_FUNCTION void add(unsigned long long* counter, unsigned long long amount) const {
    if (amount) atomicAdd(counter, amount);
  }
  DW_FUNCTION unsigned long long* histogram() const { return bins; }

  // warpSize is 64 on Instinct and 32 on Radeon.
  DW_FUNCTION Scored best(Scored own) const {
    const int wave_size = warpSize;
    for (int distance = wave_size / 2; distance > 0; distance /= 2) {
      const float score = __shfl_xor(own.score, distance);
      own = better(own, {score, __shfl_xor(own.token, distance)});
    }
    if (rank() % wave_size == 0) wave_winners[rank() / wave_size] = own;
    sync();
    for (int wave = 0; wave < kThreads / wave_size; ++wave) own = better(own, wave_winners[wave]);
    sync();
    return own;
  }
};

struct Arguments {
  Problem problem;
  float* workspace;   // [row_count, vocabulary]
  int32_t* choices;   // [row_count]
  int32_t* outcomes;  // [request_count, 2]
};

__global__ void __launch_bounds__(kThreads) select_rows(Arguments arguments) {
  __shared__ Scored wave_winners[kThreads / kSmallestWave];
  __shared__ unsigned long long bins[kBins];
  Block team{wave_winners, bins};
  const int row = blockIdx.x;
  float* logits = arguments.workspace + int64_t{row} * arguments.problem.vocabulary;
  const int32_t choice = select_token(team, arguments.problem, row, logits);
  if (team.rank() == 0) arguments.choices[row] = choice;
}

__global__ void __launch_bounds__(kThreads) walk_windows(Arguments arguments) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= arguments.problem.request_count) return;
  walk(arguments.problem, index, [&](int row) { return arguments.choices[row]; }, arguments.outcomes + 2 * index);
}

// Returns the launch's own result: hipGetLastError is sticky in HIP 7.
hipError_t launch(void (*kernel)(Arguments), int blocks, Arguments arguments, hipStream_t stream) {
  void* pointers[] = {&arguments};
  return hipLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(kThreads), pointers, 0, stream);
}

}  // namespace

// `problem` is on the host; all that it points to, and the other buffers, are on the device.
// Returns a hipError_t.
DW_EXPORT int dw_accept(const Problem* problem, float* workspace, int32_t* choices, int32_t* outcomes,
                        hipStream_t stream) {
  const Arguments arguments{*problem, workspace, choices, outcomes};
  const hipError_t error = launch(select_rows, problem->row_count, arguments, stream);
  if (error != hipSuccess) return error;
  return launch(walk_windows, (problem->request_count + kThreads - 1) / kThreads, arguments, stream);
}

}  // namespace draftwire
