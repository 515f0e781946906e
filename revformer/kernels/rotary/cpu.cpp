// Rotary positions on the CPU, in one pass; cpu.py calls it.

#include "../simd.h"

// (a, b) -> (a cos - b sin, b cos + a sin) for each pair of lanes.
static Floats turn(Floats x, Floats turns, float sign) {
  Floats partner, cos, sin;
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) {
    partner[i] = x[i ^ 1];
    cos[i] = turns[i & ~1];
    sin[i] = turns[i | 1];
  }
  Floats signs;
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) signs[i] = i % 2 ? 1 : -1;
  return x * cos + partner * (sin * signs * sign);
}

// `out` is [batch, length, heads, dim]. If `is_shared`, all sequences have the same turns.
extern "C" void turn_pairs(const void* x, const float* turns, void* out, int64_t is_bf16,
                           int64_t is_shared, int64_t sign, int64_t batch, int64_t heads,
                           int64_t length, int64_t dim, int64_t batch_stride, int64_t head_stride,
                           int64_t token_stride, int64_t threads) {
  with_number(is_bf16, [=](auto number) {
    using Number = decltype(number);
#pragma omp parallel for num_threads(threads_for(batch * heads * length * dim, threads))
    for (int64_t row = 0; row < batch * length; row++) {
      const Number* from =
          (const Number*)x + row / length * batch_stride + row % length * token_stride;
      const float* own = turns + (is_shared ? row % length : row) * dim;
      Number* to = (Number*)out + row * heads * dim;
      for (int64_t head = 0; head < heads; head++, from += head_stride, to += dim)
        for (int64_t d = 0; d < dim; d += LANES)
          write_lanes(to + d, dim - d,
                      turn(read_lanes(from + d, dim - d), read_lanes(own + d, dim - d), sign));
    }
  });
}
