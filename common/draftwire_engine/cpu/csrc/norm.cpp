#include <cmath>

#include "kernels.h"

namespace draftwire {

void rms_norm(const float* x, const float* weight, int width, float epsilon, float* y) {
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = load_first(x + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1 / std::sqrt(lane_sum(squares) / width + epsilon);
  for (int i = 0; i < width; ++i) y[i] = weight[i] * (x[i] * scale);
}

}  // namespace draftwire
