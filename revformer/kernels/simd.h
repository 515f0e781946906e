// Vectors as wide as the processor's, and a small matrix product on them.

#pragma once

#include <vector>

#include "numbers.h"

#if defined(__SSE__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 8;
#elif defined(__AVX__)
constexpr int LANES = 8, ROWS = 4;
#else
constexpr int LANES = 4, ROWS = 4;
#endif
constexpr int TILE = 2 * LANES;  // queries at a time, and columns of a register block

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

inline Floats& at(float* p) { return *reinterpret_cast<Floats*>(p); }
inline Floats at(const float* p) { return *reinterpret_cast<const Floats*>(p); }
inline Ints at(const int32_t* p) { return *reinterpret_cast<const Ints*>(p); }
inline Floats splat(float x) { return x - Floats{}; }
inline Floats select(Ints mask, Floats a, Floats b) { return mask ? a : b; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline float sum_lanes(Floats x) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(x);
#else
  for (int half = LANES / 2; half; half /= 2)
    for (int lane = 0; lane < half; lane++) x[lane] += x[lane + half];
  return x[0];
#endif
}
inline int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// Between a row of a tensor and a vector, of which only the first `count` lanes may be in the row.
#if defined(__AVX512BW__) && defined(__AVX512VL__)
inline __mmask16 first_lanes(int64_t count) { return (1 << std::min<int64_t>(count, LANES)) - 1; }
inline Floats read_lanes(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
inline Floats read_lanes(const Bf16* from, int64_t count) {
  const __m256i halves = _mm256_maskz_loadu_epi16(first_lanes(count), from);
  return (Floats)((Words)_mm512_cvtepu16_epi32(halves) << 16);
}
inline void write_lanes(float* to, int64_t count, Floats x) {
  _mm512_mask_storeu_ps(to, first_lanes(count), x);
}
inline void write_halves(Bf16* to, int64_t count, Words x) {
  _mm256_mask_storeu_epi16(to, first_lanes(count), _mm512_cvtepi32_epi16((__m512i)x));
}
#else
inline Floats read_lanes(const float* from, int64_t count) {
  if (count >= LANES) return at(from);
  Floats x = {};
  for (int i = 0; i < count; i++) x[i] = from[i];
  return x;
}
inline Floats read_lanes(const Bf16* from, int64_t count) {
  if (count >= LANES) return (Floats)(__builtin_convertvector(*(const Halves*)from, Words) << 16);
  Floats x = {};
  for (int i = 0; i < count; i++) x[i] = widen(from[i]);
  return x;
}
inline void write_lanes(float* to, int64_t count, Floats x) {
  if (count >= LANES) at(to) = x;
  else for (int i = 0; i < count; i++) to[i] = x[i];
}
inline void write_halves(Bf16* to, int64_t count, Words x) {
  if (count >= LANES) *(Halves*)to = __builtin_convertvector(x, Halves);
  else for (int i = 0; i < count; i++) to[i] = x[i];
}
#endif

inline void write_lanes(Bf16* to, int64_t count, Floats x) {  // rounds as `put` does
  const Words word = (Words)x, rounded = (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  write_halves(to, count, x == x ? rounded : Words{} + 0x7FC0);
}

template <typename To, typename From>
inline void convert(const From* from, To* to, int64_t count) {
  for (int64_t d = 0; d < count; d += LANES)
    write_lanes(to + d, count - d, read_lanes(from + d, count - d));
}

// exp(x) = 2^n exp(r) with |r| <= ln(2)/2, by Taylor's series. Exactly 0 below the normal range.
inline Floats exp_lanes(Floats x) {
  const Floats rounder = splat(12582912.f);  // 1.5 * 2^23: adding it rounds to an integer
  const Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats sum = splat(1.f / 5040);
#pragma GCC unroll 7
  for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) sum = sum * r + c;
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return select(x < -87.f, Floats{}, sum * power);
}

// For rows that are padded with zeros to whole vectors.
inline float dot(const float* a, const float* b, int64_t width) {
  Floats products = {};
  for (int64_t d = 0; d < width; d += LANES) products += at(a + d) * at(b + d);
  return sum_lanes(products);
}

// Lanes that hold two bf16 numbers each, and the instruction that adds up both of their products.
#if defined(__AVX512BF16__) && defined(__AVX512BW__)
constexpr bool HAS_PAIRS = true;
inline Floats pair_neighbours(const float* from) {  // of 2 * LANES numbers
  return (Floats)_mm512_cvtne2ps_pbh(at(from + LANES), at(from));
}
inline Floats pair(Floats lower, Floats upper) {
  const Words places = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001;
  const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(upper, lower);
  return (Floats)_mm512_permutexvar_epi16((__m512i)(places + (LANES << 16)), halves);
}
inline Floats add_pairs(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool HAS_PAIRS = false;
inline Floats pair_neighbours(const float*) { __builtin_trap(); }
inline Floats pair(Floats, Floats) { __builtin_trap(); }
inline Floats add_pairs(Floats, Floats, Floats) { __builtin_trap(); }
#endif

// C[m][n] (+)= sum over i of A[m * a_m + i * a_i] * B[i][n], for m in whole blocks of ROWS and n in
// whole blocks of TILE. The rows of B and of C are `stride` apart. With RESUME, the sums go on
// from C term by term. With PAIRS, each number of A and B is a pair.
template <bool ADD, bool RESUME = false, bool PAIRS = false>
void multiply(const float* a, int64_t a_m, int64_t a_i, const float* b, float* c, int64_t rows,
              int64_t width, int64_t depth, int64_t stride) {
  for (int64_t m = 0; m < rows; m += ROWS)
    for (int64_t n = 0; n < width; n += TILE) {
      Floats left[ROWS] = {}, right[ROWS] = {};
#pragma GCC unroll 8
      for (int r = 0; r < ROWS * RESUME; r++) {
        left[r] = at(c + (m + r) * stride + n);
        right[r] = at(c + (m + r) * stride + n + LANES);
      }
#pragma GCC unroll 2
      for (int64_t i = 0; i < depth; i++) {
        const Floats b0 = at(b + i * stride + n), b1 = at(b + i * stride + n + LANES);
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++) {
          const float* from = a + (m + r) * a_m + i * a_i;
          const Floats x = PAIRS ? (Floats)(Words{} + same_bits<uint32_t>(*from)) : splat(*from);
          left[r] = PAIRS ? add_pairs(left[r], x, b0) : left[r] + x * b0;
          right[r] = PAIRS ? add_pairs(right[r], x, b1) : right[r] + x * b1;
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < ROWS; r++) {
        float* out = c + (m + r) * stride + n;
        at(out) = ADD ? at(out) + left[r] : left[r];
        at(out + LANES) = ADD ? at(out + LANES) + right[r] : right[r];
      }
    }
}

template <bool ADD>
void multiply(const float* a, int64_t a_m, int64_t a_i, const float* b, float* c, int64_t rows,
              int64_t width, int64_t depth) {
  multiply<ADD>(a, a_m, a_i, b, c, rows, width, depth, width);
}

// to[n][m] = from[m][n], for sizes that are multiples of 4.
inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                      int64_t rows, int64_t columns) {
  for (int64_t m = 0; m < rows; m += 4)
    for (int64_t n = 0; n < columns; n += 4) {
#if defined(__SSE__)
      __m128 x[4];
      for (int r = 0; r < 4; r++) x[r] = _mm_loadu_ps(from + (m + r) * from_stride + n);
      _MM_TRANSPOSE4_PS(x[0], x[1], x[2], x[3]);
      for (int r = 0; r < 4; r++) _mm_storeu_ps(to + (n + r) * to_stride + m, x[r]);
#else
      for (int r = 0; r < 4; r++)
        for (int c = 0; c < 4; c++)
          to[(n + c) * to_stride + m + r] = from[(m + r) * from_stride + n + c];
#endif
    }
}

// Zeroed floats that start on a cache line.
class Buffer {
 public:
  explicit Buffer(int64_t size) : storage_(size + 16) {
    data_ = storage_.data() + (-reinterpret_cast<uintptr_t>(storage_.data()) % 64) / 4;
  }
  operator float*() const { return data_; }

 private:
  std::vector<float> storage_;
  float* data_;
};
