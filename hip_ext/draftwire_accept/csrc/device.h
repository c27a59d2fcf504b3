// The GPU runtime under HIP's names, for hipcc and nvcc alike, and what a block of threads does together.
#pragma once

#if defined(__CUDACC__)
#include <cuda_runtime.h>
using hipError_t = cudaError_t;
using hipStream_t = cudaStream_t;
#define hipSuccess cudaSuccess
#define hipErrorInvalidValue cudaErrorInvalidValue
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

// Every thread must call it, and every thread gets the result.
template <class T, class Combine>
DW_FUNCTION T block_reduce(T own, Combine combine) {
  __shared__ T of_wave[kMostWaves];
  const int wave_size = warpSize;
  for (int distance = wave_size / 2; distance > 0; distance /= 2) own = combine(own, from_lane(own, distance));
  if (threadIdx.x % wave_size == 0) of_wave[threadIdx.x / wave_size] = own;
  __syncthreads();
  own = of_wave[0];
  for (int wave = 1; wave < kThreads / wave_size; ++wave) own = combine(own, of_wave[wave]);
  __syncthreads();
  return own;
}

DW_FUNCTION Scored block_best(Scored own) {
  return block_reduce(own, [](Scored a, Scored b) { return better(a, b); });
}

DW_FUNCTION float block_sum(float own) {
  return block_reduce(own, [](float a, float b) { return a + b; });
}

struct Scan {
  Weight before, total;  // of the lower threads, and of all
};

DW_FUNCTION Scan block_scan(Weight own) {
  __shared__ Weight of_wave[kMostWaves];
  const int wave_size = warpSize, own_wave = threadIdx.x / wave_size;
  Scan scan{0, 0};
  for (int distance = 1; distance < wave_size; distance *= 2) {
    const Weight other = from_lane(own, distance);
    if (threadIdx.x & distance) scan.before += other;
    own += other;
  }
  if (threadIdx.x % wave_size == 0) of_wave[own_wave] = own;
  __syncthreads();
  for (int wave = 0; wave < kThreads / wave_size; ++wave) {
    if (wave < own_wave) scan.before += of_wave[wave];
    scan.total += of_wave[wave];
  }
  __syncthreads();
  return scan;
}

}  // namespace draftwire
