// What all C++ kernels share: they read and write fp32 or bf16, and add up in fp32.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

typedef uint16_t Bf16;

template <typename To, typename From>
inline To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float widen(float x) { return x; }
inline float widen(Bf16 x) { return same_bits<float>(uint32_t(x) << 16); }

inline void put(float& to, float x) { to = x; }
inline void put(Bf16& to, float x) {  // to the nearest, ties to even
  const uint32_t word = same_bits<uint32_t>(x);
  to = x == x ? (word + 0x7FFF + (word >> 16 & 1)) >> 16 : 0x7FC0;
}

// Call `work` with a value of the type that a tensor holds.
template <typename Work>
void with_number(bool is_bf16, Work work) {
  is_bf16 ? work(Bf16()) : work(float());
}

// Waking threads takes longer than a pass over a small tensor.
inline int threads_for(int64_t elements, int64_t threads) { return elements < 32768 ? 1 : threads; }
