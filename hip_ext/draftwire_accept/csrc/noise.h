// Counter-based Gumbel noise: a pure function of (seed, choice, position, token).
#pragma once

#include <math.h>

#include "layout.h"

namespace draftwire {

struct Quad {
  uint32_t words[4];
};

// Philox4x32-10 (Salmon et al., 2011).
DW_FUNCTION Quad philox(Quad counter, uint32_t key_low, uint32_t key_high) {
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.words[2];
    counter = {{uint32_t(second >> 32) ^ counter.words[1] ^ key_low, uint32_t(second),
                uint32_t(first >> 32) ^ counter.words[3] ^ key_high, uint32_t(first)}};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return counter;
}

// The random words of tokens 4 * quad to 4 * quad + 3.
DW_FUNCTION Quad random_words(const Request& request, int position, int quad) {
  return philox({{uint32_t(quad), uint32_t(position), request.choice, 0}}, request.seed_low, request.seed_high);
}

DW_FUNCTION float gumbel(uint32_t word) {
  const float uniform = fminf((float(word) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

// An upper bound on gumbel(word) that needs no logarithm: the noise is below -log(uniform).
DW_FUNCTION float gumbel_bound(uint32_t word) {
#if defined(__CUDACC__)
  return 0.7f * (__clz(word | 1) + 2);
#else
  return 0.7f * (__builtin_clz(word | 1) + 2);
#endif
}

}  // namespace draftwire
