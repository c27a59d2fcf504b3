// The GPU runtime under HIP's names, for hipcc and nvcc alike, and what a block of threads does together.
#pragma once

#if defined(__CUDACC__)
#include <cuda_runtime.h>
using hipError_t = cudaError_t;
using hipStream_t = cudaStream_t;
#define hipSuccess cudaSuccess
#define hipErrorInvalidValue cudaErrorInvalidValue
#define hipGetLastError cudaGetLastError
#define hipLaunchKernel cudaLaunchKernel
#define DW_SHUFFLE_XOR(value, distance) __shfl_xor_sync(0xFFFFFFFFu, value, distance)
#else
#include <hip/hip_runtime.h>
#define DW_SHUFFLE_XOR(value, distance) __shfl_xor(value, distance)
#endif

#include "rule.h"

namespace draftwire {

constexpr int kThreads = 256;
constexpr int kMostWaves = kThreads / 32;  // warpSize is 64 on Instinct, and 32 on Radeon and NVIDIA

template <class T>
DW_FUNCTION T from_lane(T value, int distance) {
  return DW_SHUFFLE_XOR(value, distance);
}

DW_FUNCTION Scored from_lane(Scored value, int distance) {
  const float score = from_lane(value.score, distance);
  return {score, from_lane(value.token, distance)};
}

// Reduces `value` over the block. Every thread must call it, and every thread gets the result.
template <class T, class Combine>
DW_FUNCTION T block_reduce(T value, Combine combine) {
  __shared__ T of_wave[kMostWaves];
  const int wave_size = warpSize;
  for (int distance = wave_size / 2; distance > 0; distance /= 2) value = combine(value, from_lane(value, distance));
  if (threadIdx.x % wave_size == 0) of_wave[threadIdx.x / wave_size] = value;
  __syncthreads();
  value = of_wave[0];
  for (int wave = 1; wave < kThreads / wave_size; ++wave) value = combine(value, of_wave[wave]);
  __syncthreads();
  return value;
}

DW_FUNCTION Scored block_best(Scored value) {
  return block_reduce(value, [](Scored a, Scored b) { return better(a, b); });
}

DW_FUNCTION float block_sum(float value) {
  return block_reduce(value, [](float a, float b) { return a + b; });
}

struct Scan {
  Weight before, total;  // the sums over the lower threads, and over all threads
};

DW_FUNCTION Scan block_scan(Weight value) {
  __shared__ Weight of_wave[kMostWaves];
  const int wave_size = warpSize, this_wave = threadIdx.x / wave_size;
  Scan scan{0, 0};
  for (int distance = 1; distance < wave_size; distance *= 2) {
    const Weight other = from_lane(value, distance);
    if (threadIdx.x & distance) scan.before += other;
    value += other;
  }
  if (threadIdx.x % wave_size == 0) of_wave[this_wave] = value;
  __syncthreads();
  for (int wave = 0; wave < kThreads / wave_size; ++wave) {
    if (wave < this_wave) scan.before += of_wave[wave];
    scan.total += of_wave[wave];
  }
  __syncthreads();
  return scan;
}

}  // namespace draftwire
