// SwiGLU on the CPU, in one pass over the rows of a gate and a value; cpu.py calls it.

#include "../simd.h"

// Writes the product to `out` or, given its gradient, those of the inputs to `out` and `out_value`.
// The rows of the inputs and of their gradients are `stride` apart.
template <typename Number>
static void run(const Number* gates, const Number* values, const Number* grad, Number* out,
                Number* out_value, int64_t rows, int64_t width, int64_t stride, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t d = 0; d < width; d += LANES) {
      const int64_t count = width - d, narrow = row * width + d, wide = row * stride + d;
      const Floats gate = read_lanes(gates + wide, count), value = read_lanes(values + wide, count);
      const Floats small = exp_lanes(-larger(gate, -gate));  // at most 1, so nothing overflows
      const Floats sigmoid = select(gate < 0, small, splat(1)) / (1 + small), silu = gate * sigmoid;
      if (!grad) {
        write_lanes(out + narrow, count, silu * value);
        continue;
      }
      const Floats given = read_lanes(grad + narrow, count);
      write_lanes(out + wide, count, given * value * (sigmoid + silu * (1 - sigmoid)));
      write_lanes(out_value + wide, count, given * silu);
    }
}

extern "C" void swiglu(const void* gates, const void* values, const void* grad, void* out,
                       void* out_value, int64_t is_bf16, int64_t rows, int64_t width,
                       int64_t stride, int64_t threads) {
  with_number(is_bf16, [&](auto number) {
    using Number = decltype(number);
    run((const Number*)gates, (const Number*)values, (const Number*)grad, (Number*)out,
        (Number*)out_value, rows, width, stride, threads_for(2 * rows * width, threads));
  });
}
