// What the kernels on attention heads share: the layout of their tensors, and the deal of heads.

#pragma once

#include <exception>

#include "simd.h"

// These mirror the structures in cpu_attention.py.
struct Shape {
  int64_t batch, heads, length, dim, threads;
};

struct HeadIndex {  // counts through all sequences of the batch
  int64_t number, sequence, head;
  operator int64_t() const { return number; }
};

struct Rows {  // [batch, heads, length, dim] in fp32 or bf16; contiguous along dim
  void* data;
  int64_t dim, batch_stride, head_stride, token_stride, is_bf16;

  template <typename Number = float>
  Number* row(HeadIndex head, int64_t token) const {
    return static_cast<Number*>(data) + head.sequence * batch_stride + head.head * head_stride +
           token * token_stride;
  }

  void load(HeadIndex head, int64_t token, float* to) const {
    is_bf16 ? convert(row<Bf16>(head, token), to, dim) : convert(row(head, token), to, dim);
  }

  void store(HeadIndex head, int64_t token, const float* from) const {
    is_bf16 ? convert(from, row<Bf16>(head, token), dim) : convert(from, row(head, token), dim);
  }

  void add(HeadIndex head, int64_t token, const float* from, float factor = 1) const {  // fp32 only
    float* to = row(head, token);
    for (int64_t d = 0, n = dim; d < n; d += LANES)
      write_lanes(to + d, n - d, read_lanes(to + d, n - d) + factor * read_lanes(from + d, n - d));
  }

  void prefetch(HeadIndex head, int64_t token) const {
    if (!data) return;
    const char* from = is_bf16 ? (char*)row<Bf16>(head, token) : (char*)row(head, token);
    for (int64_t byte = 0; byte < dim * (is_bf16 ? 2 : 4); byte += 64)
      __builtin_prefetch(from + byte, 0, 2);
    asm volatile("");  // or GCC finds that the function has no effect, and drops its calls
  }
};

// Where one head of an output is added up in fp32: in place, or in a buffer if the output is bf16.
class Sums : public Rows {
 public:
  Sums(const Rows& output, int64_t length)
      : Rows(output), output_(output), length_(output.data ? length : 0),
        buffer_(output.is_bf16 * length * output.dim) {
    if (is_bf16) static_cast<Rows&>(*this) = {buffer_, dim, 0, 0, dim, false};
  }

  void begin(HeadIndex head) const {
    for (int64_t token = 0; token < length_; token++)
      for (int64_t d = 0; d < dim; d += LANES)
        write_lanes(row(head, token) + d, dim - d, Floats{});
  }

  void finish(HeadIndex head) const {
    if (output_.is_bf16)
      for (int64_t token = 0; token < length_; token++)
        output_.store(head, token, row(head, token));
  }

 private:
  const Rows output_;
  const int64_t length_;
  Buffer buffer_;
};

// One thread does all of a head, so no result depends on the number of threads.
// Returns 0, or 1 if memory ran out.
template <typename Head, typename Problem>
int for_each_head(const Problem& p, bool backward) {
  const int64_t heads = p.batch * p.heads, workers = std::min(p.threads, heads);
  int failed = 0;
#pragma omp parallel for num_threads(p.threads) schedule(static, 1) reduction(| : failed)
  for (int64_t worker = 0; worker < workers; worker++) {
#if defined(__SSE__)  // subnormal numbers are many times as slow, so they count as zero
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
#endif
    try {
      Head head(p, backward);
      const int64_t end = heads * (worker + 1) / workers;
      for (int64_t index = heads * worker / workers; index < end; index++) {
        const HeadIndex which{index, index / p.heads, index % p.heads};
        backward ? head.backward(which) : head.forward(which);
      }
    } catch (const std::exception&) {
      failed = 1;
    }
#if defined(__SSE__)
    _mm_setcsr(mode);
#endif
  }
  return failed;
}
