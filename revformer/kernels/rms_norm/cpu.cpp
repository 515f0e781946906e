// RMS normalisation on the CPU, a row at a time; cpu.py calls it.
//
// With r = (mean(x^2) + eps)^(-1/2) and u = grad * scale, the gradient is r u - r^3 mean(u x) x.

#include <cmath>

#include "../simd.h"

template <typename Number>
static void run_row(const Number* x, const float* scale, float eps, const Number* grad, Number* out,
                    int64_t width) {
  Floats squares = {}, products = {};
  for (int64_t d = 0; d < width; d += LANES) {
    const int64_t count = width - d;
    const Floats own = read_lanes(x + d, count);
    squares += own * own;
    if (grad) products += own * read_lanes(grad + d, count) * read_lanes(scale + d, count);
  }
  const float r = 1 / std::sqrt(sum_lanes(squares) / width + eps);
  const float along = r * r * sum_lanes(products) / width;
  for (int64_t d = 0; d < width; d += LANES) {
    const int64_t count = width - d;
    const Floats own = read_lanes(x + d, count), factor = read_lanes(scale + d, count);
    write_lanes(out + d, count,
                grad ? r * (read_lanes(grad + d, count) * factor - along * own) : own * r * factor);
  }
}

extern "C" void rms_norm(const void* x, const float* scale, const float* eps, const void* grad,
                         void* out, int64_t is_bf16, int64_t rows, int64_t width, int64_t threads) {
  with_number(is_bf16, [=](auto number) {
    using Number = decltype(number);
#pragma omp parallel for num_threads(threads_for(2 * rows * width, threads))
    for (int64_t at = 0; at < rows * width; at += width)
      run_row((const Number*)x + at, scale, *eps, grad ? (const Number*)grad + at : nullptr,
              (Number*)out + at, width);
  });
}
