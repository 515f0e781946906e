// The short convolution on the CPU, on contiguous [batch, length, dim]; cpu.py calls it.

#include "../simd.h"

namespace {

struct Sizes {
  int64_t batch, length, dim, taps, before, threads;
};

// out[t] = sum over k of weight[k] * x[t + sign * (k - before)]. The gradient of x has sign -1.
template <typename In, typename Out>
void mix(const In* x, const float* weight, Out* out, const Sizes s, int sign) {
#pragma omp parallel for num_threads(s.threads)
  for (int64_t row = 0; row < s.batch * s.length; row++) {
    const int64_t token = row % s.length;
    for (int64_t d = 0; d < s.dim; d += LANES) {
      Floats total = {};
      for (int64_t k = 0, shift = -sign * s.before; k < s.taps; k++, shift += sign)
        if (uint64_t(token + shift) < uint64_t(s.length))
          total += read_lanes(weight + k * s.dim + d, s.dim - d) *
                   read_lanes(x + (row + shift) * s.dim + d, s.dim - d);
      write_lanes(out + row * s.dim + d, s.dim - d, total);
    }
  }
}

// Threads take channels of their own, so the order of a sum does not depend on their number.
template <typename In, typename Out>
void weight_gradient(const In* x, const Out* grad, float* result, const Sizes s) {
  constexpr int64_t BLOCK = 32;  // tokens that stay in the cache for all taps
  std::fill_n(result, s.taps * s.dim, 0.f);
  const int64_t share = round_up((s.dim + s.threads - 1) / s.threads, LANES);
#pragma omp parallel for num_threads(s.threads)
  for (int64_t low = 0; low < s.dim; low += share)
    for (int64_t start = 0; start < s.batch * s.length; start += s.length)
      for (int64_t first = 0; first < s.length; first += BLOCK)
        for (int64_t k = 0, shift = -s.before; k < s.taps; k++, shift++) {
          const int64_t begin = start + std::max(first, -shift);
          const int64_t end = start + std::min({first + BLOCK, s.length, s.length - shift});
          for (int64_t d = low; d < std::min(low + share, s.dim); d += LANES) {
            const int64_t count = s.dim - d;
            Floats total = {};
            for (int64_t row = begin; row < end; row++)
              total += read_lanes(grad + row * s.dim + d, count) *
                       read_lanes(x + (row + shift) * s.dim + d, count);
            float* sum = result + k * s.dim + d;
            write_lanes(sum, count, read_lanes(sum, count) + total);
          }
        }
}

}  // namespace

extern "C" void convolve(const void* x, const float* weight, void* out, int64_t x_is_bf16,
                         int64_t out_is_bf16, int64_t batch, int64_t length, int64_t dim,
                         int64_t taps, int64_t before, int64_t threads) {
  const Sizes s{batch, length, dim, taps, before, threads_for(batch * length * dim, threads)};
  with_number(x_is_bf16, [&](auto in) {
    with_number(out_is_bf16, [&](auto result) {
      mix((const decltype(in)*)x, weight, (decltype(result)*)out, s, 1);
    });
  });
}

extern "C" void convolve_backward(const void* x, const float* weight, const void* grad,
                                  void* grad_x, float* grad_weight, int64_t x_is_bf16,
                                  int64_t grad_is_bf16, int64_t batch, int64_t length, int64_t dim,
                                  int64_t taps, int64_t before, int64_t threads) {
  const Sizes s{batch, length, dim, taps, before, threads_for(batch * length * dim, threads)};
  with_number(x_is_bf16, [&](auto in) {
    with_number(grad_is_bf16, [&](auto result) {
      const auto* given = (const decltype(result)*)grad;
      mix(given, weight, (decltype(in)*)grad_x, s, -1);
      weight_gradient((const decltype(in)*)x, given, grad_weight, s);
    });
  });
}
