// The few vector operations that the kernels need. The library is compiled once for each
// instruction set, and library.py loads the best one that the host runs.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define DW_INLINE inline __attribute__((always_inline))
#define DW_UNROLL _Pragma("GCC unroll 16")

namespace draftwire {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr int kVectorBytes = kLanes * 4;
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));

template <class Vector = Floats>
DW_INLINE Vector load(const void* source) {
  Vector value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

DW_INLINE void store(float* target, Floats value) { std::memcpy(target, &value, sizeof value); }

// For the ends of rows: the first `count` lanes, the rest zero.
DW_INLINE Floats load_first(const float* source, int count) {
  if (count >= kLanes) return load(source);
  Floats value = {};
  for (int lane = 0; lane < count; ++lane) value[lane] = source[lane];
  return value;
}

DW_INLINE void store_first(float* target, Floats value, int count) {
  if (count >= kLanes) return store(target, value);
  for (int lane = 0; lane < count; ++lane) target[lane] = value[lane];
}

DW_INLINE Floats splat(float value) { return value - Floats{}; }

DW_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// Spelled out, not left to the compiler, so that every tile shape rounds in the same way.
DW_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

template <class Combine>
DW_INLINE float fold_lanes(Floats value, Combine combine) {
  DW_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Floats swapped;
    DW_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = value[lane ^ distance];
    value = combine(value, swapped);
  }
  return value[0];
}

DW_INLINE float lane_sum(Floats value) {
  return fold_lanes(value, [](Floats a, Floats b) { return a + b; });
}

DW_INLINE float lane_max(Floats value) {
  return fold_lanes(value, [](Floats a, Floats b) { return maximum(a, b); });
}

// Adding this pushes a small float's fraction out of the mantissa, which rounds it.
constexpr float kRoundingShift = 12582912.0f;  // 1.5 * 2^23

DW_INLINE Ints round_to_ints(Floats value) {
  return (Ints)(value + kRoundingShift) - (Ints)splat(kRoundingShift);
}

// e^x to about one unit in the last place. Zero below -87; NaN stays NaN.
DW_INLINE Floats exponential(Floats x) {
  const Floats bounded = x > 88.0f ? splat(88.0f) : x;
  const Ints twos = round_to_ints(bounded * 1.44269504f);
  const Floats whole = __builtin_convertvector(twos, Floats);
  Floats rest = multiply_add(whole, splat(-0.693359375f), bounded);  // ln 2, in two parts
  rest = multiply_add(whole, splat(2.12194440e-4f), rest);
  Floats series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  DW_UNROLL
  for (float term : kTerms) series = multiply_add(series, rest, splat(term));
  const Floats result = series * (Floats)((Words)(twos + 127) << 23);
  return x < -87.0f ? Floats{} : result;
}

DW_INLINE Floats widen_float16(const char* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(source));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(source));
#else
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  const Words bits = __builtin_convertvector(load<Halves>(source), Words);
  const Words magnitude = (bits & 0x7fff) << 13;
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);  // rebias; right for subnormals too
  const Words widened = (bits & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite;
  return (Floats)(widened | (bits & 0x8000) << 16);
#endif
}

// x86's dot-product instruction takes one unsigned operand, so there the weights are stored with
// this offset and the sum starts from its correction.
#if defined(__AVX512VNNI__)
constexpr int kInt8Offset = 128;
#else
constexpr int kInt8Offset = 0;
#endif

// Adds to each lane the dot product of its four weight bytes with four input bytes.
DW_INLINE Ints dot_bytes(Ints weights, int32_t four_inputs, Ints sum) {
  const Ints inputs = four_inputs - Ints{};
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVX2__)
  const __m256i signed_inputs = _mm256_sign_epi8((__m256i)inputs, (__m256i)weights);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), signed_inputs);
  return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(__aarch64__)
  const int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
  return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)));
#else
  DW_UNROLL
  for (int shift = 0; shift < 32; shift += 8)
    sum += ((Ints)((Words)weights << shift) >> 24) * ((Ints)((Words)inputs << shift) >> 24);
  return sum;
#endif
}

}  // namespace draftwire
