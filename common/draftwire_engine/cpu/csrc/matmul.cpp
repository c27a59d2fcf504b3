// Matrix products for few rows. Each weight is read from memory once, in its stored width, and is
// widened in registers, so rows are nearly free until arithmetic overtakes memory bandwidth.
#include <algorithm>

#include "kernels.h"

namespace draftwire {
namespace {

// With a row or two the product only waits for memory, and is fastest if it prefetches a little ahead
// into L1. More rows need L1 for their inputs, and a longer lead to ride out a slow fetch.
constexpr int kFewRows = 2, kShortLead = 2048, kLongLead = 8192;  // leads in bytes

// `ahead` is the next address to prefetch, and moves by `pace` for each line used.
struct Prefetcher {
  const char* ahead;
  int pace;
  template <int kRows>
  DW_INLINE void line() {
    __builtin_prefetch(ahead, 0, kRows <= kFewRows ? 3 : 2);
    ahead += pace;
  }
};

// A format lays out a group of one row's inputs, and adds a group's products to a tile's sums.
template <Format kFormat>
struct FloatFormat {
  static constexpr int kMaxRows = kRegisters == 32 ? 12 : 5;
  static constexpr int kStepBytes = kPanelColumns * (kFormat == kFloat32 ? 4 : 2);
  static constexpr int kGroupBytes = kInputGroup * kStepBytes;

  struct Group {
    float values[kInputGroup];
  };

  static DW_INLINE void prepare(const float* x, int count, Group& group) {
    DW_UNROLL
    for (int i = 0; i < kInputGroup; i += kLanes) store(group.values + i, load_first(x + i, count - i));
  }

  static DW_INLINE void widen(const char* step, Floats& low, Floats& high) {
    if constexpr (kFormat == kBfloat16) {
      const Words pairs = load<Words>(step);
      low = (Floats)(pairs << 16);
      high = (Floats)(pairs & 0xffff0000u);
    } else if constexpr (kFormat == kFloat16) {
      low = widen_float16(step);
      high = widen_float16(step + kStepBytes / 2);
    } else {
      low = load(step);
      high = load(step + kStepBytes / 2);
    }
  }

  template <int kRows>
  static DW_INLINE void add(const char* weights, const Group* x, Floats (&sums)[kRows][2],
                            Prefetcher& prefetcher) {
    constexpr int kSteps = std::max(1, kCacheLine / kStepBytes);
#pragma GCC unroll 1
    for (int first = 0; first < kInputGroup; first += kSteps) {
      DW_UNROLL
      for (int byte = 0; byte < kSteps * kStepBytes; byte += kCacheLine) prefetcher.line<kRows>();
      DW_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Floats low, high;
        widen(weights + (first + step) * kStepBytes, low, high);
        DW_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats input = splat(x[row].values[first + step]);
          sums[row][0] = multiply_add(input, low, sums[row][0]);
          sums[row][1] = multiply_add(input, high, sums[row][1]);
        }
      }
    }
  }
};

// For drafts only: 8-bit weights with a scale per column, times inputs with a scale per group.
struct Int8Format {
  static constexpr int kMaxRows = kRegisters == 32 ? 6 : 3;
  static constexpr int kStepBytes = kPanelColumns * 4;
  static constexpr int kGroupBytes = kInputGroup * kPanelColumns;

  struct Group {
    int32_t quads[kInputGroup / 4];
    float scale;
    int32_t correction;
  };

  static DW_INLINE void prepare(const float* x, int count, Group& group) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    Floats parts[kInputGroup / kLanes], largest = splat(1e-20f), total = {};
    DW_UNROLL
    for (int i = 0; i < kInputGroup / kLanes; ++i) {
      parts[i] = load_first(x + i * kLanes, count - i * kLanes);
      largest = maximum(largest, maximum(parts[i], -parts[i]));
    }
    group.scale = lane_max(largest) / 127;
    DW_UNROLL
    for (int i = 0; i < kInputGroup / kLanes; ++i) {
      const Ints rounded = round_to_ints(parts[i] * (1 / group.scale));
      const Bytes bytes = __builtin_convertvector(rounded, Bytes);
      std::memcpy(group.quads + i * kLanes / 4, &bytes, sizeof bytes);
      total += __builtin_convertvector(rounded, Floats);
    }
    group.correction = static_cast<int32_t>(-kInt8Offset * lane_sum(total));
  }

  template <int kRows>
  static DW_INLINE void add(const char* weights, const Group* x, Floats (&sums)[kRows][2],
                            Prefetcher& prefetcher) {
    Ints dots[kRows][2];
    DW_UNROLL
    for (int row = 0; row < kRows; ++row) dots[row][0] = dots[row][1] = x[row].correction - Ints{};
    DW_UNROLL
    for (int step = 0; step < kInputGroup / 4; ++step) {
      DW_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int offset = step * kStepBytes + half * kVectorBytes;
        if (offset % kCacheLine == 0) prefetcher.line<kRows>();
        const Ints bytes = load<Ints>(weights + offset);
        DW_UNROLL
        for (int row = 0; row < kRows; ++row)
          dots[row][half] = dot_bytes(bytes, x[row].quads[step], dots[row][half]);
      }
    }
    DW_UNROLL
    for (int row = 0; row < kRows; ++row) {
      DW_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Floats dot = __builtin_convertvector(dots[row][half], Floats);
        sums[row][half] = multiply_add(dot, splat(x[row].scale), sums[row][half]);
      }
    }
  }
};

// Scales, biases and gates one row's sums for a panel, and writes them.
DW_INLINE void write_row(const Matrix& matrix, int panel, const float* sums, float* y, bool accumulate) {
  Floats halves[2];
  for (int half = 0; half < 2; ++half) {
    const int column = panel * kPanelColumns + half * kLanes;
    halves[half] = load(sums + half * kLanes);
    if (matrix.scales) halves[half] *= load(matrix.scales + column);
    if (matrix.bias) halves[half] += load(matrix.bias + column);
  }
  if (matrix.gated) halves[0] = halves[0] / (1.0f + exponential(-halves[0])) * halves[1];
  const int vectors = matrix.gated ? 1 : 2;
  for (int half = 0; half < vectors; ++half) {
    const int column = (panel * vectors + half) * kLanes, count = matrix.outputs - column;
    if (accumulate) halves[half] += load_first(y + column, count);
    store_first(y + column, halves[half], count);
  }
}

template <class F, int kRows>
__attribute__((noinline)) void multiply_tile(const char* panel, const typename F::Group* x, int groups,
                                             Prefetcher prefetcher, float* out) {
  Floats sums[kRows][2] = {};
  for (int group = 0; group < groups; ++group)
    F::template add<kRows>(panel + group * F::kGroupBytes, x + group * kRows, sums, prefetcher);
  DW_UNROLL
  for (int row = 0; row < kRows; ++row) {
    store(out + row * kPanelColumns, sums[row][0]);
    store(out + row * kPanelColumns + kLanes, sums[row][1]);
  }
}

template <class F>
void multiply_as(const Matrix& matrix, const float* x, int rows, float* y, bool accumulate) {
  const int groups = ceil_div(matrix.inputs, kInputGroup);
  const int panels = ceil_div(matrix.outputs, matrix.gated ? kLanes : kPanelColumns);
  const int64_t panel_bytes = int64_t{groups} * F::kGroupBytes;
  const int tiles = ceil_div(rows, F::kMaxRows);
  const auto first_row = [&](int tile) { return int64_t{rows} * tile / tiles; };

  // Each thread lays out its own copy, [tile][group][row]: cheaper than a barrier.
  static thread_local Scratch scratch;
  auto* prepared = scratch.get<typename F::Group>(int64_t{rows} * groups);
  for (int tile = 0; tile < tiles; ++tile) {
    const int64_t first = first_row(tile), count = first_row(tile + 1) - first;
    for (int row = 0; row < count; ++row)
      for (int group = 0; group < groups; ++group)
        F::prepare(x + (first + row) * matrix.inputs + group * kInputGroup,
                   matrix.inputs - group * kInputGroup, prepared[first * groups + group * count + row]);
  }

  const auto multiply_panel = [&](int panel) {
    const char* weights = matrix.panels + panel * panel_bytes;
    for (int tile = 0; tile < tiles; ++tile) {
      // Later tiles find the panel in cache, so each fetches a share of the next one instead.
      const Prefetcher prefetcher =
          tiles == 1 ? Prefetcher{weights + (rows <= kFewRows ? kShortLead : kLongLead), kCacheLine}
                     : Prefetcher{weights + panel_bytes + panel_bytes * tile / tiles,
                                  ceil_div(kCacheLine, tiles)};
      const int64_t first = first_row(tile), count = first_row(tile + 1) - first;
      float sums[F::kMaxRows * kPanelColumns];
      with_constant<F::kMaxRows>(count, [&](auto kRows) {
        multiply_tile<F, kRows()>(weights, prepared + first * groups, groups, prefetcher, sums);
      });
      for (int row = 0; row < count; ++row)
        write_row(matrix, panel, sums + row * kPanelColumns, y + (first + row) * matrix.outputs, accumulate);
    }
  };
  if (tiles <= 2) {  // memory limits it, and long runs prefetch best
#pragma omp for schedule(guided)
    for (int panel = 0; panel < panels; ++panel) multiply_panel(panel);
  } else {  // short runs, so that a thread that loses its core holds up little
#pragma omp for schedule(dynamic, 2)
    for (int panel = 0; panel < panels; ++panel) multiply_panel(panel);
  }
}

}  // namespace

void multiply(const Matrix& matrix, const float* x, int rows, float* y, bool accumulate) {
  switch (matrix.format) {
    case kFloat32: return multiply_as<FloatFormat<kFloat32>>(matrix, x, rows, y, accumulate);
    case kBfloat16: return multiply_as<FloatFormat<kBfloat16>>(matrix, x, rows, y, accumulate);
    case kFloat16: return multiply_as<FloatFormat<kFloat16>>(matrix, x, rows, y, accumulate);
    case kInt8: return multiply_as<Int8Format>(matrix, x, rows, y, accumulate);
  }
}

}  // namespace draftwire
