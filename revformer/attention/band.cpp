// Band attention on the CPU; band.py states what it computes, band_cpu.py calls it.
//
// Each query has a SIMD lane of its own and adds up its keys in order, with exact zeros for the
// hidden ones. One thread does all of a head. So a result depends neither on the number of threads
// nor on which other tokens share the tile, not even in its rounding.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

namespace {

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
inline Floats select(Ints mask, Floats a, Floats b) {
  return (Floats)((mask & (Ints)a) | (~mask & (Ints)b));
}
inline int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

// exp(x) = 2^n exp(r) with |r| <= ln(2)/2, by Taylor's series. Exactly 0 below the normal range.
inline Floats exp_lanes(Floats x) {
  const Floats rounder = splat(12582912.f);  // 1.5 * 2^23: adding it rounds to an integer
  const Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats sum = splat(1.f / 5040);
  for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) sum = sum * r + c;
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return select(x < -87.f, Floats{}, sum * power);
}

// C[m][n] (+)= sum over i of A[m * a_m + i * a_i] * B[i][n], for m in whole blocks of ROWS and n in
// whole blocks of TILE. B and C both have rows of `width`.
template <bool ADD>
void multiply(const float* a, int64_t a_m, int64_t a_i, const float* b, float* c, int64_t rows,
              int64_t width, int64_t depth) {
  for (int64_t m = 0; m < rows; m += ROWS)
    for (int64_t n = 0; n < width; n += TILE) {
      Floats left[ROWS] = {}, right[ROWS] = {};
      for (int64_t i = 0; i < depth; i++) {
        const Floats b0 = at(b + i * width + n), b1 = at(b + i * width + n + LANES);
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++) {
          const Floats x = splat(a[(m + r) * a_m + i * a_i]);
          left[r] += x * b0;
          right[r] += x * b1;
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < ROWS; r++) {
        float* out = c + (m + r) * width + n;
        at(out) = ADD ? at(out) + left[r] : left[r];
        at(out + LANES) = ADD ? at(out + LANES) + right[r] : right[r];
      }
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

}  // namespace

// These two mirror the structures in band_cpu.py.
struct Input {  // [batch, heads, length, dim], fp32 or bf16, contiguous along dim
  const void* data;
  int64_t batch_stride, head_stride, token_stride, is_bf16;
};

struct Problem {
  int64_t batch, heads, length, dim, rounds, n_buckets, before, after, include_self, threads;
  int64_t dropout_threshold;
  double dropout_scale;
  const int32_t *buckets, *dropout_keys;
  Input q, k, v, out, grad;
  float *merged, *logsumexp, *grad_q, *grad_k, *grad_v;  // contiguous, zeroed by the caller
};

namespace {

// One thread's work space, for one head at a time.
class Head {
 public:
  Head(const Problem& problem, bool backward)
      : p(problem),
        width(round_up(p.dim, TILE)),
        most_keys(std::min(p.length, p.before + p.after + TILE) + ROWS),
        order(p.length), starts(p.n_buckets + 1),
        keys((p.length + ROWS) * width), values((p.length + ROWS) * width),
        grad_keys(backward * (p.length + ROWS) * width),
        grad_values(backward * (p.length + ROWS) * width),
        delta(backward * p.length),
        queries(TILE * width), grads(TILE * width), columns(TILE * width), result(TILE * width),
        weights(most_keys * TILE), grad_weights(backward * most_keys * TILE) {}

  void forward(int64_t index) {
    head = index;
    float* merged = p.merged + head * p.length * p.dim;
    float* logsumexp = p.logsumexp + head * p.length;
    std::fill_n(logsumexp, p.length, -INFINITY);
    for (int64_t round = 0; round < p.rounds; round++) {
      sort(round);
      for (int64_t first = 0; first < count; first += TILE) {
        begin_tile(first);
        alignas(64) float peaks[TILE], totals[TILE];
        for (int lane = 0; lane < TILE; lane += LANES) exponentiate(lane, peaks, totals);
        multiply<false>(weights, 1, TILE, values + low * width, result, TILE, width, n_keys);
        for (int64_t i = 0; i < n_queries; i++) {
          if (totals[i] == 0) continue;
          const int64_t token = order[first + i];
          const float peak = std::max(logsumexp[token], peaks[i]);
          const float old = std::exp(logsumexp[token] - peak), fresh = std::exp(peaks[i] - peak);
          const float total = old + fresh * totals[i], keep = old / total, take = fresh / total;
          float* row = merged + token * p.dim;
          for (int64_t d = 0; d < p.dim; d++) row[d] = keep * row[d] + take * result[i * width + d];
          logsumexp[token] = peak + std::log(total);
        }
      }
    }
    for (int64_t i = 0; i < count; i++)
      if (logsumexp[order[i]] == -INFINITY) load(p.v, order[i], merged + order[i] * p.dim);
  }

  void backward(int64_t index) {
    head = index;
    const float* logsumexp = p.logsumexp + head * p.length;
    for (int64_t token = 0; token < p.length; token++) {
      load(p.grad, token, grads);
      load(p.out, token, queries);
      Floats products = {};
      for (int64_t d = 0; d < width; d += LANES) products += at(grads + d) * at(queries + d);
      delta[token] = 0;
      for (int lane = 0; lane < LANES; lane++) delta[token] += products[lane];
    }
    for (int64_t round = 0; round < p.rounds; round++) {
      sort(round);
      std::fill_n(+grad_keys, (count + ROWS) * width, 0.f);
      std::fill_n(+grad_values, (count + ROWS) * width, 0.f);
      for (int64_t first = 0; first < count; first += TILE) {
        begin_tile(first);
        load_tile(p.grad, first, grads);
        multiply<false>(values + low * width, width, 1, columns, grad_weights, n_keys, TILE, p.dim);
        alignas(64) float shifts[TILE] = {}, deltas[TILE] = {};
        for (int64_t i = 0; i < n_queries; i++) {
          shifts[i] = logsumexp[order[first + i]];
          deltas[i] = delta[order[first + i]];
        }
        for (int lane = 0; lane < TILE; lane += LANES) differentiate(lane, shifts, deltas);
        multiply<true>(weights, TILE, 1, grads, grad_values + low * width, n_keys, width, TILE);
        multiply<true>(grad_weights, TILE, 1, queries, grad_keys + low * width, n_keys, width, TILE);
        multiply<false>(grad_weights, 1, TILE, keys + low * width, result, TILE, width, n_keys);
        for (int64_t i = 0; i < n_queries; i++) add(p.grad_q, order[first + i], result + i * width);
      }
      for (int64_t i = 0; i < count; i++) {
        add(p.grad_k, order[i], grad_keys + i * width);
        add(p.grad_v, order[i], grad_values + i * width);
      }
    }
    for (int64_t i = 0; i < count; i++)
      if (logsumexp[order[i]] == -INFINITY) {
        load(p.grad, order[i], grads);
        add(p.grad_v, order[i], grads);
      }
  }

 private:
  // Counting sort by (bucket, position), without the padding; then keys and values in that order.
  void sort(int64_t round) {
    buckets = p.buckets + (head * p.rounds + round) * p.length;
    std::fill(starts.begin(), starts.end(), 0);
    for (int64_t token = 0; token < p.length; token++)
      if (buckets[token] >= 0) starts[buckets[token]]++;
    for (int64_t bucket = 0; bucket < p.n_buckets; bucket++) starts[bucket + 1] += starts[bucket];
    count = starts[p.n_buckets];
    for (int64_t token = p.length - 1; token >= 0; token--)
      if (buckets[token] >= 0) order[--starts[buckets[token]]] = token;
    for (int64_t i = 0; i < count; i++) {
      load(p.k, order[i], keys + i * width);
      load(p.v, order[i], values + i * width);
    }
    std::fill_n(keys + count * width, ROWS * width, 0.f);
    std::fill_n(values + count * width, ROWS * width, 0.f);
  }

  // Find the keys that the tile's queries see, and put their logits in weights[key][query].
  void begin_tile(int64_t first) {
    n_queries = std::min<int64_t>(TILE, count - first);
    for (int64_t i = 0; i < TILE; i++) {
      from[i] = to[i] = query_keys[i] = 0;
      self[i] = p.include_self ? -1 : first + i;
      if (i >= n_queries) continue;
      const int64_t token = order[first + i];
      from[i] = std::max<int64_t>(starts[buckets[token]], first + i - p.before);
      to[i] = std::min<int64_t>(starts[buckets[token] + 1], first + i + p.after + 1);
      if (p.dropout_keys) query_keys[i] = p.dropout_keys[head * 2 * p.length + token];
    }
    low = from[0];
    n_keys = to[n_queries - 1] - low;
    load_tile(p.q, first, queries);
    multiply<false>(keys + low * width, width, 1, columns, weights, n_keys, TILE, p.dim);
  }

  void exponentiate(int lane, float* peaks, float* totals) {
    Floats peak = splat(-INFINITY), total = {};
    for (int64_t j = 0; j < n_keys; j++) {
      float* logit = weights + j * TILE + lane;
      at(logit) = select(visible(j, lane), at(logit), splat(-INFINITY));
      peak = select(at(logit) > peak, at(logit), peak);
    }
    peak = select(peak == -INFINITY, Floats{}, peak);
    for (int64_t j = 0; j < n_keys; j++) {
      float* weight = weights + j * TILE + lane;
      at(weight) = exp_lanes(at(weight) - peak);
      total += at(weight);
      if (p.dropout_keys) at(weight) *= dropout(j, lane);
    }
    at(peaks + lane) = peak;
    at(totals + lane) = total;
  }

  // Turn logits into weights, and the weights' gradients into the logits' gradients.
  void differentiate(int lane, const float* shifts, const float* deltas) {
    for (int64_t j = 0; j < round_up(n_keys, ROWS); j++) {
      float *weight = weights + j * TILE + lane, *grad = grad_weights + j * TILE + lane;
      const Floats kept = p.dropout_keys && j < n_keys ? dropout(j, lane) : splat(1.f);
      const Floats probability =
          select(visible(j, lane), exp_lanes(at(weight) - at(shifts + lane)), Floats{});
      at(weight) = probability * kept;
      at(grad) = probability * (at(grad) * kept - at(deltas + lane));
    }
  }

  Ints visible(int64_t j, int lane) const {
    const Ints place = Ints{} + int32_t(low + j);
    return (place >= at(from + lane)) & (place < at(to + lane)) & (place != at(self + lane));
  }

  Floats dropout(int64_t j, int lane) const {
    const int32_t key = p.dropout_keys[(head * 2 + 1) * p.length + order[low + j]];
    Ints mixed = (Ints)((Words)(at(query_keys + lane) ^ key) * 0x2C1B3C6Du);
    mixed = (Ints)((Words)(mixed ^ (mixed >> 15)) * 0x297A2D39u);
    return select(mixed >= int32_t(p.dropout_threshold), splat(p.dropout_scale), Floats{});
  }

  // Load the tile's rows of x, and their transpose into `columns`.
  void load_tile(const Input& x, int64_t first, float* rows) {
    for (int64_t i = 0; i < n_queries; i++) load(x, order[first + i], rows + i * width);
    std::fill(rows + n_queries * width, rows + TILE * width, 0.f);
    for (int64_t d = 0; d < p.dim; d++)
      for (int i = 0; i < TILE; i++) columns[d * TILE + i] = rows[i * width + d];
  }

  void load(const Input& x, int64_t token, float* row) const {
    const int64_t offset =
        head / p.heads * x.batch_stride + head % p.heads * x.head_stride + token * x.token_stride;
    if (!x.is_bf16) {
      std::memcpy(row, static_cast<const float*>(x.data) + offset, 4 * p.dim);
      return;
    }
    const uint16_t* halves = static_cast<const uint16_t*>(x.data) + offset;
    for (int64_t d = 0, dim = p.dim; d < dim; d++) {
      const uint32_t word = uint32_t(halves[d]) << 16;
      std::memcpy(row + d, &word, 4);
    }
  }

  void add(float* total, int64_t token, const float* row) const {
    float* target = total + (head * p.length + token) * p.dim;
    for (int64_t d = 0; d < p.dim; d++) target[d] += row[d];
  }

  const Problem& p;
  const int64_t width, most_keys;
  std::vector<int32_t> order, starts;
  Buffer keys, values, grad_keys, grad_values, delta;              // for all tokens
  Buffer queries, grads, columns, result, weights, grad_weights;   // for one tile
  const int32_t* buckets = nullptr;
  int64_t head = 0, count = 0, n_queries = 0, low = 0, n_keys = 0;
  alignas(64) int32_t from[TILE], to[TILE], self[TILE], query_keys[TILE];
};

}  // namespace

// Returns 0, or 1 if memory ran out.
extern "C" int band_attention(const Problem* p, int backward) {
  const int64_t heads = p->batch * p->heads, workers = std::min(p->threads, heads);
  int failed = 0;
#pragma omp parallel for num_threads(p->threads) schedule(static, 1) reduction(| : failed)
  for (int64_t worker = 0; worker < workers; worker++) {
    try {
      Head head(*p, backward);
      for (int64_t index = worker; index < heads; index += workers)
        backward ? head.backward(index) : head.forward(index);
    } catch (const std::bad_alloc&) {
      failed = 1;
    }
  }
  return failed;
}
