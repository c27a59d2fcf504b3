// Small helpers that the kernels share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "simd.h"

#define DW_EXPORT extern "C" __attribute__((visibility("default")))

namespace draftwire {

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

// Aligned working memory that only grows, so that a steady loop never allocates.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    const size_t lines = count * sizeof(T) / kCacheLine + 1;
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

// Calls `body` with `count` (1 to kMax) as a compile-time constant, so that tiles live in registers.
template <int kMax, class Body>
DW_INLINE void with_constant(int count, Body&& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  }
  body(std::integral_constant<int, kMax>{});
}

}  // namespace draftwire
