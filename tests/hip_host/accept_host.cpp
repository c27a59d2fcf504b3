// The HIP kernel's own source, built against the stand-in runtime.
#include "accept.hip"

extern "C" {
unsigned stand_in_largest_grid = 0;
// If set, every launch fails with this, as on a GPU that the library was not built for.
int stand_in_launch_error = 0;
// As in HIP 7, an error stays here until it is read.
int stand_in_last_error = 0;
}

hipError_t hipGetLastError() { return hipError_t(std::exchange(stand_in_last_error, 0)); }

hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, hipStream_t) {
  using draftwire::Arguments;
  if (stand_in_launch_error) return hipError_t(stand_in_last_error = stand_in_launch_error);
  if (grid.x > stand_in_largest_grid) stand_in_largest_grid = grid.x;
  const auto function = reinterpret_cast<void (*)(Arguments)>(const_cast<void*>(kernel));
  return stand_in::run_grid(grid, block, [&] { function(*static_cast<Arguments*>(arguments[0])); });
}

DW_EXPORT void stand_in_configure(int wave_size, int reversed) {
  warpSize = wave_size;
  stand_in::reversed = reversed;
}
