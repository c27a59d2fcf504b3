// The C interface to single steps. Each call runs one team of torch's own OpenMP runtime.
#include "kernels.h"

namespace draftwire {

DW_EXPORT int dw_lanes() { return kLanes; }

DW_EXPORT int dw_int8_offset() { return kInt8Offset; }

// Returns the best build that this processor runs: 2 for AVX-512, 1 for AVX2, else 0. Call it in the
// baseline build, which runs anywhere.
DW_EXPORT int dw_host_level() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

DW_EXPORT void dw_multiply(const Matrix* matrix, const float* x, int rows, float* y, int threads) {
#pragma omp parallel num_threads(threads)
  multiply(*matrix, x, rows, y, false);
}

DW_EXPORT void dw_attend_variant(const Attention* layer, const AttentionVariant* variant, const Batch* batch,
                                 Strided queries, Strided keys, Strided values, float* out, int threads) {
#pragma omp parallel num_threads(threads)
  attend(*layer, *variant, *batch, queries, keys, values, out);
}

DW_EXPORT void dw_rms_norm(const float* x, const float* weight, int rows, int width, float epsilon, float* y,
                           int threads) {
#pragma omp parallel for num_threads(threads) if (rows >= 32)
  for (int64_t row = 0; row < rows; ++row) rms_norm(x + row * width, weight, width, epsilon, y + row * width);
}

}  // namespace draftwire
