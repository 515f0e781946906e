// Band attention on the CPU; spec.py states what it computes, cpu.py calls it.
//
// Each query has a SIMD lane of its own and adds up its keys in order, with exact zeros for the
// hidden ones. So an output does not depend on which other tokens share the tile, not even in its
// rounding.

#include "../heads.h"
#include "products.h"

struct Problem : Shape {  // mirrors the structure in cpu.py
  int64_t rounds, n_buckets, before, after, include_self, dropout_threshold;
  double dropout_scale, scale;
  const int32_t *buckets, *dropout_keys;  // without buckets, all tokens are in the first
  float* logsumexp;
  Rows q, k, v, out, grad, grad_q, grad_k, grad_v;
};

namespace {

constexpr int64_t STRETCH = 128;  // keys at a time in the backward pass

// One thread's work space, for one head at a time. Keys, values and their gradients are held for a
// window that slides along the sorted order, so they stay in the cache at any length.
class Head {
 public:
  Head(const Problem& problem, bool backward)
      : p(problem),
        is_backward(backward),
        width(round_up(p.dim, TILE)),
        most_keys(std::min(p.length, p.before + p.after + TILE) + ROWS),
        capacity(std::min(p.length + ROWS, 3 * most_keys)),
        products(p.q.is_bf16 && p.v.is_bf16, width), order(p.length), starts(p.n_buckets + 1),
        keys(capacity * width), values(capacity * width), inverse_norms(capacity),
        grad_keys(backward * capacity * width), grad_values(backward * capacity * width),
        delta(backward * p.length), divisors(!backward * p.length),
        queries(TILE * width), grads(TILE * width), columns(TILE * width),
        grad_columns(TILE * width), result(TILE * width),
        weights((backward ? STRETCH : most_keys) * TILE), grad_weights(backward * STRETCH * TILE),
        out(backward ? Rows{} : p.out, p.length), grad_q(p.grad_q, p.length),
        grad_k(p.grad_k, p.length), grad_v(p.grad_v, p.length) {}

  void forward(HeadIndex index) {
    begin_head(index);
    std::fill_n(logsumexp, p.length, -INFINITY);
    std::fill_n(+divisors, p.length, 0.f);
    for (int64_t round = 0; round < p.rounds; round++) {
      sort(round);
      for (int64_t first = 0; first < count; first += TILE) {
        begin_tile(first);
        products.plain<false>(band(keys), width, columns, weights, n_keys, TILE, p.dim);
        alignas(64) float peaks[TILE], totals[TILE];
        for (int lane = 0; lane < TILE; lane += LANES) exponentiate(lane, peaks, totals);
        products.transposed(weights, band(values), result, n_keys);
        merge(first, peaks, totals);
      }
    }
    for (int64_t token = 0; token < p.length; token++)
      if (divisors[token] != 0) logsumexp[token] += std::log(divisors[token]);
      else if (is_real(token)) p.v.load(head, token, out.row(head, token));
    out.finish(head);
  }

  void backward(HeadIndex index) {
    begin_head(index);
    for (int64_t token = 0; token < p.length; token++) {
      p.grad.load(head, token, grads);
      p.out.load(head, token, queries);
      delta[token] = dot(grads, queries, width);
    }
    for (int64_t round = 0; round < p.rounds; round++) {
      sort(round);
      for (int64_t first = 0; first < count; first += TILE) {
        begin_tile(first);
        load_tile(p.grad, first, 1, grads, grad_columns);
        alignas(64) float shifts[TILE] = {}, deltas[TILE] = {};
        for (int64_t i = 0; i < n_queries; i++) {
          shifts[i] = logsumexp[order[first + i]];
          deltas[i] = delta[order[first + i]];
        }
        const int64_t begin = low, end = low + n_keys;
        for (low = begin; low < end; low += STRETCH) {
          n_keys = std::min(STRETCH, end - low);
          backward_through_keys(shifts, deltas);
        }
        for (int64_t i = 0; i < n_queries; i++)
          grad_q.add(head, order[first + i], result + i * width, p.scale);
      }
      retire(count);
    }
    for (int64_t i = 0; i < count; i++)
      if (logsumexp[order[i]] == -INFINITY) {
        p.grad.load(head, order[i], grads);
        grad_v.add(head, order[i], grads);
      }
    for (const Sums* x : {&grad_q, &grad_k, &grad_v}) x->finish(head);
  }

 private:
  // For one stretch of the tile's keys, so that all five products find it in the cache.
  void backward_through_keys(const float* shifts, const float* deltas) {
    products.plain<false>(band(keys), width, columns, weights, n_keys, TILE, p.dim);
    products.plain<false>(band(values), width, grad_columns, grad_weights, n_keys, TILE, p.dim);
    for (int lane = 0; lane < TILE; lane += LANES) differentiate(lane, shifts, deltas);
    products.transposed(grad_weights, band(keys), result, n_keys);
    products.plain<true>(weights, TILE, grads, band(grad_values), n_keys, width, TILE);
    products.plain<true>(grad_weights, TILE, queries, band(grad_keys), n_keys, width, TILE);
  }

  void begin_head(HeadIndex index) {
    head = index;
    logsumexp = p.logsumexp + head * p.length;
    for (const Sums* x : {&out, &grad_q, &grad_k, &grad_v}) x->begin(head);
  }

  int32_t bucket_of(int64_t token) const { return buckets ? buckets[token] : 0; }
  bool is_real(int64_t token) const { return uint32_t(bucket_of(token)) < p.n_buckets; }

  // Counting sort by (bucket, position), without the padding.
  void sort(int64_t round) {
    if (p.buckets) buckets = p.buckets + (head * p.rounds + round) * p.length;
    std::fill(starts.begin(), starts.end(), 0);
    for (int64_t token = 0; token < p.length; token++)
      if (is_real(token)) starts[bucket_of(token)]++;
    for (int64_t bucket = 0; bucket < p.n_buckets; bucket++) starts[bucket + 1] += starts[bucket];
    count = starts[p.n_buckets];
    for (int64_t token = p.length - 1; token >= 0; token--)
      if (is_real(token)) order[--starts[bucket_of(token)]] = token;
    base = loaded = retired = 0;
  }

  // Load the tile's queries, and the keys that they see.
  void begin_tile(int64_t first) {
    n_queries = std::min<int64_t>(TILE, count - first);
    for (int64_t i = 0; i < TILE; i++) {
      from[i] = to[i] = query_keys[i] = 0;
      self[i] = p.include_self ? -1 : first + i;
      if (i >= n_queries) continue;
      const int64_t token = order[first + i];
      from[i] = std::max<int64_t>(starts[bucket_of(token)], first + i - p.before);
      to[i] = std::min<int64_t>(starts[bucket_of(token) + 1], first + i + p.after + 1);
      if (p.dropout_keys) query_keys[i] = p.dropout_keys[head * 2 * p.length + token];
    }
    low = from[0];
    n_keys = to[n_queries - 1] - low;
    slide();
    load_tile(p.q, first, p.scale, queries, columns);
    prefetch(first + TILE);
    std::fill_n(+result, TILE * width, 0.f);
  }

  // Make the window hold the tile's keys, and the rows that round them up to a block.
  void slide() {
    const int64_t high = low + n_keys + ROWS;
    if (is_backward) retire(low);
    if (high - base > capacity) {
      for (float* rows : {+keys, +values, +grad_keys, +grad_values})
        if (is_backward || rows == keys || rows == values)
          std::memmove(rows, band(rows), 4 * (loaded - low) * width);
      std::memmove(inverse_norms, inverse_norms + low - base, 4 * (loaded - low));
      base = low;
    }
    for (; loaded < high; loaded++) {
      const int64_t offset = (loaded - base) * width;
      float *key = keys + offset, *value = values + offset;
      if (is_backward)
        for (int64_t d = offset; d < offset + width; d += LANES)
          at(grad_keys + d) = at(grad_values + d) = Floats{};
      if (loaded >= count) {
        for (float* row : {key, value}) std::fill_n(row, width, 0.f);
        continue;
      }
      p.v.load(head, order[loaded], value);
      (p.k.data ? p.k : p.q).load(head, order[loaded], key);
      if (p.k.data) continue;
      const float factor = 1 / std::sqrt(dot(key, key, width) + 1e-20f);
      inverse_norms[loaded - base] = factor;
      for (int64_t d = 0, n = p.dim; d < n; d += LANES)  // no NaN into the padding
        write_lanes(key + d, n - d, at(key + d) * factor);
    }
  }

  // Hand over the gradients of the keys before `end`, which no later query sees.
  void retire(int64_t end) {
    for (; retired < end; retired++) {
      const int64_t token = order[retired], offset = (retired - base) * width;
      float *grad = grad_keys + offset, *key = keys + offset;
      grad_v.add(head, token, grad_values + offset);
      if (p.k.data) {
        grad_k.add(head, token, grad);
        continue;
      }
      const float along = dot(grad, key, width);
      for (int64_t d = 0; d < width; d += LANES) at(grad + d) -= along * at(key + d);
      grad_q.add(head, token, grad, inverse_norms[retired - base]);
    }
  }

  // The sorted order jumps about, which the processor cannot foresee.
  void prefetch(int64_t first) const {
    for (int64_t i = loaded; i < std::min(count, loaded + TILE); i++)
      for (const Rows* x : {p.k.data ? &p.k : &p.q, &p.v}) x->prefetch(head, order[i]);
    for (int64_t i = first; i < std::min(count, first + TILE); i++) {
      p.grad.prefetch(head, order[i]);
      for (const Sums* x : {&out, &grad_q, &grad_v}) x->prefetch(head, order[i]);
      __builtin_prefetch(logsumexp + order[i]);
      if (buckets) __builtin_prefetch(buckets + order[i]);
      if (is_backward) __builtin_prefetch(delta + order[i]);
    }
  }

  float* band(float* window) const { return window + (low - base) * width; }

  // Fold the tile's unnormalised sums into its tokens' outputs. Until the last round has ended,
  // `logsumexp` holds each token's largest logit, and `divisors` its sum of weights under that.
  void merge(int64_t first, float* peaks, float* totals) {
    alignas(64) float old_peaks[TILE] = {}, old_totals[TILE] = {}, keep[TILE], take[TILE];
    for (int64_t i = 0; i < n_queries; i++) {
      old_peaks[i] = logsumexp[order[first + i]];
      old_totals[i] = divisors[order[first + i]];
    }
    for (int lane = 0; lane < TILE; lane += LANES) {
      const Floats peak = larger(at(old_peaks + lane), at(peaks + lane));
      const Floats old = at(old_totals + lane) * exp_lanes(at(old_peaks + lane) - peak);
      const Floats fresh = exp_lanes(at(peaks + lane) - peak);
      const Floats total = old + fresh * at(totals + lane);
      at(keep + lane) = old / total;
      at(take + lane) = fresh / total;
      at(old_peaks + lane) = peak;
      at(old_totals + lane) = total;
    }
    for (int64_t i = 0; i < n_queries; i++) {
      if (totals[i] == 0) continue;
      const int64_t token = order[first + i];
      logsumexp[token] = old_peaks[i];
      divisors[token] = old_totals[i];
      float *row = out.row(head, token), *sum = result + i * width;
      for (int64_t d = 0, n = p.dim; d < n; d += LANES)
        write_lanes(row + d, n - d, keep[i] * read_lanes(row + d, n - d) + take[i] * at(sum + d));
    }
  }

  // The keys from `begin` to `end` are all that the queries in these lanes can see.
  std::pair<int64_t, int64_t> keys_of(int lane) const {
    if (lane >= n_queries) return {0, 0};
    const int64_t begin = from[lane], end = to[std::min<int64_t>(lane + LANES, n_queries) - 1];
    return {std::clamp<int64_t>(begin - low, 0, n_keys), std::clamp<int64_t>(end - low, 0, n_keys)};
  }

  void clear_outside(float* tile, int lane, int64_t begin, int64_t end) const {
    for (int64_t j = 0; j < begin; j++) at(tile + j * TILE + lane) = Floats{};
    for (int64_t j = end; j < round_up(n_keys, ROWS); j++) at(tile + j * TILE + lane) = Floats{};
  }

  void exponentiate(int lane, float* peaks, float* totals) {
    const auto [begin, end] = keys_of(lane);
    const Visible visible = visible_from(lane);
    float* const column = weights + lane;
    Floats peak = splat(-INFINITY), total = {};
    for (int64_t j = begin; j < end; j++) {
      const Floats logit = select(visible(j), at(column + j * TILE), splat(-INFINITY));
      at(column + j * TILE) = logit;
      peak = larger(logit, peak);
    }
    peak = select(peak == -INFINITY, Floats{}, peak);
    const bool drops = p.dropout_keys;
    for (int64_t j = begin; j < end; j++) {
      const Floats weight = exp_lanes(at(column + j * TILE) - peak);
      total += weight;
      at(column + j * TILE) = drops ? weight * dropout(j, lane) : weight;
    }
    clear_outside(weights, lane, begin, end);
    at(peaks + lane) = peak;
    at(totals + lane) = total;
  }

  // Turn logits into weights, and the weights' gradients into the logits' gradients.
  void differentiate(int lane, const float* shifts, const float* deltas) {
    const auto [begin, end] = keys_of(lane);
    const Visible visible = visible_from(lane);
    const Floats shift = at(shifts + lane), mean = at(deltas + lane);
    float *const column = weights + lane, *const grad_column = grad_weights + lane;
    const bool drops = p.dropout_keys;
    for (int64_t j = begin; j < end; j++) {
      float *weight = column + j * TILE, *grad = grad_column + j * TILE;
      const Floats kept = drops ? dropout(j, lane) : splat(1.f);
      const Floats probability = select(visible(j), exp_lanes(at(weight) - shift), Floats{});
      at(weight) = probability * kept;
      at(grad) = probability * (at(grad) * kept - mean);
    }
    for (float* tile : {+weights, +grad_weights}) clear_outside(tile, lane, begin, end);
  }

  struct Visible {  // which lanes see the tile's key number j
    Ints from, to, self;
    Ints operator()(int32_t j) const { return (j >= from) & (j < to) & (j != self); }
  };

  Visible visible_from(int lane) const {
    const int32_t first = low;
    return {at(from + lane) - first, at(to + lane) - first, at(self + lane) - first};
  }

  Floats dropout(int64_t j, int lane) const {
    const int32_t key = p.dropout_keys[(head * 2 + 1) * p.length + order[low + j]];
    Ints mixed = (Ints)((Words)(at(query_keys + lane) ^ key) * 0x2C1B3C6Du);
    mixed = (Ints)((Words)(mixed ^ (mixed >> 15)) * 0x297A2D39u);
    return select(mixed >= int32_t(p.dropout_threshold), splat(p.dropout_scale), Floats{});
  }

  // Load the tile's rows of `factor * x`, and their transpose.
  void load_tile(const Rows& x, int64_t first, float factor, float* rows, float* transposed) {
    for (int64_t i = 0; i < n_queries; i++) x.load(head, order[first + i], rows + i * width);
    std::fill(rows + n_queries * width, rows + TILE * width, 0.f);
    if (factor != 1)
      for (int64_t i = 0; i < TILE * width; i += LANES) at(rows + i) *= factor;
    transpose(rows, width, transposed, TILE, TILE, width);
  }

  const Problem& p;
  const bool is_backward;
  const int64_t width, most_keys, capacity;
  const Products products;
  std::vector<int32_t> order, starts;
  Buffer keys, values, inverse_norms, grad_keys, grad_values;     // for the window
  Buffer delta, divisors;                                         // for all tokens
  Buffer queries, grads, columns, grad_columns, result;           // for one tile
  Buffer weights, grad_weights;                                   // [key][query]
  const Sums out, grad_q, grad_k, grad_v;
  const int32_t* buckets = nullptr;
  float* logsumexp = nullptr;
  HeadIndex head = {};
  int64_t count = 0, n_queries = 0, n_keys = 0;
  int64_t base = 0, retired = 0, low = 0, loaded = 0;  // places in the sorted order, ascending
  alignas(64) int32_t from[TILE], to[TILE], self[TILE], query_keys[TILE];
};

}  // namespace

extern "C" int attend(const Problem* p, int backward) { return for_each_head<Head>(*p, backward); }
