// A stand-in for the HIP runtime that runs a kernel's own source on the CPU, a fibre for each thread.
//
// A wave runs until it meets a block barrier before the next wave starts, so a missing barrier
// shows in at least one of the two orders. Blocks run one after another, in both orders too. Time is
// not modelled. It has no allocation and no synchronisation, so a source that used one would not compile.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x;
  explicit dim3(unsigned size = 1) : x(size) {}
};
using hipStream_t = void*;
enum hipError_t { hipSuccess = 0, hipErrorInvalidValue = 1, hipErrorLaunchFailure = 719 };

inline dim3 threadIdx, blockIdx;
inline int warpSize = 64;

namespace stand_in {

enum State { kRunnable, kAtShuffle, kAtBarrier, kFinished };

// swapcontext makes a system call, so only a first entry uses it. The sanitizers know no other way.
struct Place {
  ucontext_t context;
  jmp_buf jump;
  bool can_jump = false;
};

inline void transfer(Place& from, Place& to) {
#if !defined(__SANITIZE_ADDRESS__)
  from.can_jump = true;
  if (_setjmp(from.jump)) return;
  if (to.can_jump) _longjmp(to.jump, 1);
#endif
  swapcontext(&from.context, &to.context);
}

struct Fibre {
  Place place;
  std::vector<char> stack = std::vector<char>(64 * 1024);
  State state = kFinished;
  uint64_t offered[2];  // by turns, since a lane runs on to its next shuffle before others have read
  unsigned shuffles;
};

inline bool reversed = false;
inline Place scheduler;
inline std::vector<Fibre> fibres;
inline std::function<void()> kernel_body;

inline void pause(State state) {
  fibres[threadIdx.x].state = state;
  transfer(fibres[threadIdx.x].place, scheduler);
}

inline void run_thread() {
  for (;; pause(kFinished)) kernel_body();
}

inline void create_fibres(int threads) {
  fibres = std::vector<Fibre>(threads);
  for (Fibre& fibre : fibres) {
    getcontext(&fibre.place.context);
    fibre.place.context.uc_stack.ss_sp = fibre.stack.data();
    fibre.place.context.uc_stack.ss_size = fibre.stack.size();
    makecontext(&fibre.place.context, run_thread, 0);
  }
}

inline int in_order(int index, int count) { return reversed ? count - 1 - index : index; }

// Runs a wave to its next barrier or its end. False if its lanes stop at different kinds of place.
inline bool run_wave(int first) {
  do {
    for (int lane = 0; lane < warpSize; ++lane) {
      threadIdx.x = first + in_order(lane, warpSize);
      transfer(scheduler, fibres[threadIdx.x].place);
    }
    for (int lane = 1; lane < warpSize; ++lane)
      if (fibres[first + lane].state != fibres[first].state) return false;
  } while (fibres[first].state == kAtShuffle);
  return true;
}

inline bool run_block(int threads) {
  if (int(fibres.size()) != threads) create_fibres(threads);
  for (Fibre& fibre : fibres) fibre.shuffles = 0;
  const int waves = threads / warpSize;
  do {
    for (int wave = 0; wave < waves; ++wave)
      if (!run_wave(in_order(wave, waves) * warpSize)) return false;
    for (const Fibre& fibre : fibres)
      if (fibre.state != fibres[0].state) return false;
  } while (fibres[0].state == kAtBarrier);
  return true;
}

inline hipError_t run_grid(dim3 grid, dim3 block, std::function<void()> body) {
  kernel_body = std::move(body);
  for (unsigned index = 0; index < grid.x; ++index) {
    blockIdx.x = in_order(index, grid.x);
    if (run_block(block.x)) continue;
    fibres.clear();
    return hipErrorLaunchFailure;
  }
  return hipSuccess;
}

}  // namespace stand_in

inline void __syncthreads() { stand_in::pause(stand_in::kAtBarrier); }

template <class T>
T __shfl_xor(T value, int distance) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  if (distance >= warpSize) std::abort();
  const unsigned turn = stand_in::fibres[threadIdx.x].shuffles++ % 2;
  std::memcpy(&stand_in::fibres[threadIdx.x].offered[turn], &value, sizeof value);
  stand_in::pause(stand_in::kAtShuffle);
  std::memcpy(&value, &stand_in::fibres[threadIdx.x ^ distance].offered[turn], sizeof value);
  return value;
}

inline void atomicAdd(unsigned long long* counter, unsigned long long amount) { *counter += amount; }

hipError_t hipGetLastError();
hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, hipStream_t);
