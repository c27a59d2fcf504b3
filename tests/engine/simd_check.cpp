// Checks each operation that simd.h spells differently for each instruction set against scalar code.
// It needs no Python, so it can be cross-compiled and run under an emulator.
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "simd.h"

using namespace draftwire;

static int failures = 0;

static void expect(bool holds, const char* what) {
  if (!holds && failures++ < 10) std::printf("wrong: %s\n", what);
}

int main() {
  for (int round = 0; round < 2000; ++round) {
    int8_t weights[kVectorBytes], inputs[4];
    uint16_t halves[kLanes];
    Floats x;
    for (int8_t& byte : weights) byte = std::rand() % 255 - 127;
    for (int8_t& byte : inputs) byte = std::rand() % 255 - 127;
    for (uint16_t& bits : halves) bits = std::rand() % 0x7c00;
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = (std::rand() % 16000 - 8000) / 100.0f;

    const Ints dots = dot_bytes(load<Ints>(weights), load<int32_t>(inputs), Ints{} + 5);
    const Floats widened = widen_float16(reinterpret_cast<char*>(halves));
    const Floats powers = exponential(x), sums = multiply_add(x, splat(2), splat(3));
    for (int lane = 0; lane < kLanes; ++lane) {
      int dot = 5;
      for (int i = 0; i < 4; ++i) dot += weights[4 * lane + i] * inputs[i];
      expect(dots[lane] == dot, "dot_bytes");
      const int exponent = halves[lane] >> 10, fraction = halves[lane] & 1023;
      expect(widened[lane] == (exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24)),
             "widen_float16");
      expect(std::fabs(powers[lane] / std::exp(double{x[lane]}) - 1) < 3e-7, "exponential");
      expect(sums[lane] == x[lane] * 2 + 3, "multiply_add");
      expect(lane_max(x) >= x[lane], "lane_max");
    }
  }
  return failures > 0;
}
