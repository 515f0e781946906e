// The passes over a tile of logits on the CPU; plain.py says what they do.

#include "../simd.h"

// The logits that are summed in fp32. A longer sum would lose many small terms beside a large one.
constexpr int64_t STRETCH = 32 * LANES;

// Calls `work` with the vectors of a row before and after `skipped`, filled up with -inf.
template <typename Number, typename Work>
static void around(const Number* row, int64_t width, int64_t skipped, Work work) {
  Ints lanes;
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  const auto over = [&](int64_t d, int64_t end) {
    for (; d + LANES <= end; d += LANES) work(read_lanes(row + d, LANES));
    if (d < end) work(select(lanes < int(end - d), read_lanes(row + d, end - d), splat(-INFINITY)));
  };
  if (skipped < 0 || skipped >= width) return over(0, width);
  over(0, skipped);
  over(skipped + 1, width);
}

extern "C" void log_sums(const void* z, const int64_t* targets, float* sums, int64_t is_bf16,
                         int64_t rows, int64_t width, int64_t start, int64_t threads) {
  with_number(is_bf16, [&](auto number) {
#pragma omp parallel for num_threads(threads_for(rows * width, threads))
    for (int64_t n = 0; n < rows; n++) {
      const auto* row = (const decltype(number)*)z + n * width;
      const int64_t place = targets[n] - start;
      Floats tops = splat(-INFINITY);
      around(row, width, place, [&](Floats x) { tops = larger(x, tops); });
      float top = -3e38f;  // finite, or a row of -inf would give NaN
      for (int lane = 0; lane < LANES; lane++) top = std::max(top, tops[lane]);
      double sum = 0;
      for (int64_t d = 0; d < width; d += STRETCH) {
        Floats part = {};
        around(row + d, std::min(STRETCH, width - d), place - d,
               [&](Floats x) { part += exp_lanes(x - top); });
        sum += sum_lanes(part);
      }
      sums[n] = top + std::log(float(sum));
    }
  });
}

extern "C" void to_gradients(void* z, const int64_t* targets, const float* total,
                             const float* shares, const float* at_target, int64_t is_bf16,
                             int64_t rows, int64_t width, int64_t start, int64_t threads) {
  with_number(is_bf16, [&](auto number) {
#pragma omp parallel for num_threads(threads_for(rows * width, threads))
    for (int64_t n = 0; n < rows; n++) {
      auto* row = (decltype(number)*)z + n * width;
      const float shift = total[n], share = shares[n];
      for (int64_t d = 0; d < width; d += LANES)
        write_lanes(row + d, width - d, share * exp_lanes(read_lanes(row + d, width - d) - shift));
      const int64_t place = targets[n] - start;
      if (0 <= place && place < width) put(row[place], at_target[n]);
    }
  });
}
