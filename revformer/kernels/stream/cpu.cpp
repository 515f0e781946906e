// A whole step of a fixed-point stream in one pass over memory; plain.py
// states what it computes.

#include "../numbers.h"

namespace {

// As integers, magnitudes keep their order, and NaN ranks above inf.
inline int32_t magnitude(float x) { return same_bits<int32_t>(x) & 0x7FFFFFFF; }

inline uint32_t weight(uint32_t index) {
  const uint32_t mixed = (index + 1) * 0x2C1B3C6Du;
  return (mixed ^ uint32_t(int32_t(mixed) >> 15)) * 0x297A2D39u | 1;
}

template <typename Number>
void add(int32_t* stream, int64_t sheet_stride, const Number* update, int64_t sheets, int64_t rows,
         int columns, float scale, uint32_t direction, int threads, int32_t* report) {
  int32_t peak = 0;
  uint32_t checksum = 0;
#pragma omp parallel for num_threads(threads) reduction(max : peak) reduction(+ : checksum)
  for (int64_t row = 0; row < sheets * rows; row++) {
    int32_t* __restrict bits = stream + row / rows * sheet_stride + row % rows * columns;
    const Number* __restrict numbers = update + row * columns;
    int32_t row_peak = 0;
    uint32_t sum = 0;
    for (int column = 0; column < columns; column++) {
      const float unrounded = widen(numbers[column]) * scale, scaled = std::nearbyint(unrounded);
      const int32_t word = same_bits<int32_t>(unrounded);
      const int32_t own = magnitude(scaled), total = magnitude(float(bits[column]) + scaled);
      const uint32_t addend = int32_t(own < magnitude(0x1p31f) ? scaled : 0.f);
      row_peak = std::max(row_peak, std::max(own, total));
      sum += uint32_t(word ^ (word >> 16)) * weight(column);
      bits[column] += direction * addend;
    }
    peak = std::max(peak, row_peak);
    checksum += sum * weight(~uint32_t(row));
  }
  report[0] = peak;
  report[1] = checksum;
}

}  // namespace

extern "C" void add_to_stream(int32_t* stream, const void* update, int32_t* report, int64_t is_bf16,
                              int64_t sheets, int64_t sheet_stride, int64_t rows, int64_t columns,
                              double scale, int64_t direction, int64_t threads) {
  with_number(is_bf16, [&](auto number) {
    add(stream, sheet_stride, static_cast<const decltype(number)*>(update), sheets, rows, columns,
        scale, direction, threads_for(sheets * rows * columns, threads), report);
  });
}
