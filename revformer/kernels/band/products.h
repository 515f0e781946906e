// The matrix products of band attention, on work space that is in fp32.
//
// For bf16 tensors on a processor with AVX512-BF16, both factors are rounded to bf16, as in flash
// attention, and two terms of a sum are packed into each lane. That doubles the speed. The sums stay
// in fp32.

#pragma once

#include "../simd.h"

class Products {
 public:
  // No matrix has rows longer than `width`, which is a multiple of TILE.
  Products(bool is_bf16, int64_t width)
      : is_paired_(is_bf16 && HAS_PAIRS), width_(width), a_(is_paired_ * TILE * width),
        b_(is_paired_ * TILE * width) {}

  // C (+)= A B. The rows of A are `stride` apart, and padded with zeros to whole tiles.
  template <bool ADD>
  void plain(const float* a, int64_t stride, const float* b, float* c, int64_t rows, int64_t width,
             int64_t depth) const {
    if (!is_paired_) return multiply<ADD>(a, stride, 1, b, c, rows, width, depth);
    const int64_t pairs = (depth + 1) / 2;
    for (int64_t i = 0; i < pairs; i++)
      pair_rows(b + 2 * i * width, b + (2 * i + 1) * width, b_ + i * width, width);
    for (int64_t m = 0; m < rows; m += TILE) {
      const int64_t count = std::min<int64_t>(TILE, round_up(rows - m, ROWS));
      for (int64_t i = 0; i < count * stride; i += TILE)
        at(a_ + i / 2) = pair_neighbours(a + m * stride + i);
      multiply<ADD, false, true>(a_, stride / 2, 1, b_, c + m * width, count, width, pairs, width);
    }
  }

  // C += A' B, for an A of TILE columns. Each sum goes on from C, term by term.
  // If `depth` is odd, A must have one more row, of zeros, and B one more of any numbers.
  void transposed(const float* a, const float* b, float* c, int64_t depth) const {
    // All of C's blocks take their turn on a stretch of B that fits the first cache.
    const int64_t stretch = is_paired_ ? 2 * TILE : std::max<int64_t>(16, 4096 / width_);
    for (; depth > 0; depth -= stretch, a += stretch * TILE, b += stretch * width_) {
      const int64_t count = std::min(depth, stretch), pairs = (count + 1) / 2;
      if (!is_paired_) {
        multiply<false, true>(a, 1, TILE, b, c, TILE, width_, count, width_);
        continue;
      }
      for (int64_t i = 0; i < pairs; i++) {  // the processor adds a lane's upper half first
        pair_rows(a + (2 * i + 1) * TILE, a + 2 * i * TILE, a_ + i * TILE, TILE);
        pair_rows(b + (2 * i + 1) * width_, b + 2 * i * width_, b_ + i * width_, width_);
      }
      multiply<false, true, true>(a_, 1, TILE, b_, c, TILE, width_, pairs, width_);
    }
  }

 private:
  static void pair_rows(const float* lower, const float* upper, float* to, int64_t width) {
    for (int64_t n = 0; n < width; n += LANES) at(to + n) = pair(at(lower + n), at(upper + n));
  }

  const bool is_paired_;
  const int64_t width_;
  const Buffer a_, b_;
};
