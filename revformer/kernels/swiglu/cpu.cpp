// SwiGLU on the CPU, in one pass over rows of [gate, value]; cpu.py calls it.

#include "../simd.h"

// Writes the product or, given its gradient, that of the row.
template <typename Number>
static void run(const Number* x, const Number* grad, Number* out, int64_t rows, int64_t width,
                int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t d = 0; d < width; d += LANES) {
      const int64_t count = width - d, narrow = row * width + d, wide = narrow + row * width;
      const Floats gate = read_lanes(x + wide, count), value = read_lanes(x + wide + width, count);
      const Floats small = exp_lanes(-larger(gate, -gate));  // at most 1, so nothing overflows
      const Floats sigmoid = select(gate < 0, small, splat(1)) / (1 + small), silu = gate * sigmoid;
      if (!grad) {
        write_lanes(out + narrow, count, silu * value);
        continue;
      }
      const Floats given = read_lanes(grad + narrow, count);
      write_lanes(out + wide, count, given * value * (sigmoid + silu * (1 - sigmoid)));
      write_lanes(out + wide + width, count, given * silu);
    }
}

extern "C" void swiglu(const void* x, const void* grad, void* out, int64_t is_bf16, int64_t rows,
                       int64_t width, int64_t threads) {
  with_number(is_bf16, [&](auto number) {
    using Number = decltype(number);
    run((const Number*)x, (const Number*)grad, (Number*)out, rows, width,
        threads_for(2 * rows * width, threads));
  });
}
