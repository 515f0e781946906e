// Band attention on the CPU; spec.py states what it computes, cpu.py calls it.
//
// Each query has a SIMD lane of its own and adds up its keys in order, with exact zeros for the
// hidden ones. So an output does not depend on which other tokens share the tile, not even in its
// rounding.

#include "../heads.h"

struct Problem : Shape {  // mirrors the structure in cpu.py
  int64_t rounds, n_buckets, before, after, include_self, dropout_threshold;
  double dropout_scale, scale;
  const int32_t *buckets, *dropout_keys;  // without buckets, all tokens are in the first
  float* logsumexp;
  Rows q, k, v, out, grad, grad_q, grad_k, grad_v;
};

namespace {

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
        order(p.length), starts(p.n_buckets + 1),
        keys(capacity * width), values(capacity * width), inverse_norms(capacity),
        grad_keys(backward * capacity * width), grad_values(backward * capacity * width),
        delta(backward * p.length),
        queries(TILE * width), grads(TILE * width), columns(TILE * width), result(TILE * width),
        weights(most_keys * TILE), grad_weights(backward * most_keys * TILE),
        out(backward ? Rows{} : p.out, p.length), grad_q(p.grad_q, p.length),
        grad_k(p.grad_k, p.length), grad_v(p.grad_v, p.length) {}

  void forward(int64_t index) {
    begin_head(index);
    std::fill_n(logsumexp, p.length, -INFINITY);
    for (int64_t round = 0; round < p.rounds; round++) {
      sort(round);
      for (int64_t first = 0; first < count; first += TILE) {
        begin_tile(first);
        alignas(64) float peaks[TILE], totals[TILE];
        for (int lane = 0; lane < TILE; lane += LANES) exponentiate(lane, peaks, totals);
        multiply<false>(weights, 1, TILE, band(values), result, TILE, width, n_keys);
        for (int64_t i = 0; i < n_queries; i++)
          if (totals[i] != 0) merge(order[first + i], result + i * width, peaks[i], totals[i]);
      }
    }
    for (int64_t i = 0; i < count; i++)
      if (logsumexp[order[i]] == -INFINITY) p.v.load(head, order[i], out.row(head, order[i]));
    out.finish(head);
  }

  void backward(int64_t index) {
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
        load_tile(p.grad, first, 1, grads);
        multiply<false>(band(values), width, 1, columns, grad_weights, n_keys, TILE, p.dim);
        alignas(64) float shifts[TILE] = {}, deltas[TILE] = {};
        for (int64_t i = 0; i < n_queries; i++) {
          shifts[i] = logsumexp[order[first + i]];
          deltas[i] = delta[order[first + i]];
        }
        for (int lane = 0; lane < TILE; lane += LANES) differentiate(lane, shifts, deltas);
        multiply<true>(weights, TILE, 1, grads, band(grad_values), n_keys, width, TILE);
        multiply<true>(grad_weights, TILE, 1, queries, band(grad_keys), n_keys, width, TILE);
        multiply<false>(grad_weights, 1, TILE, band(keys), result, TILE, width, n_keys);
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
  void begin_head(int64_t index) {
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

  // Find the keys that the tile's queries see, and put their logits in weights[key][query].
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
    load_tile(p.q, first, p.scale, queries);
    prefetch(first + TILE);
    multiply<false>(band(keys), width, 1, columns, weights, n_keys, TILE, p.dim);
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
        for (float* rows : {+grad_keys, +grad_values}) std::fill_n(rows + offset, width, 0.f);
      if (loaded >= count) {
        for (float* row : {key, value}) std::fill_n(row, width, 0.f);
        continue;
      }
      p.v.load(head, order[loaded], value);
      (p.k.data ? p.k : p.q).load(head, order[loaded], key);
      if (p.k.data) continue;
      const float factor = 1 / std::sqrt(dot(key, key, width) + 1e-20f);
      inverse_norms[loaded - base] = factor;
      for (int64_t d = 0, dim = p.dim; d < dim; d++) key[d] *= factor;  // no NaN into the padding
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

  // Fold one round's unnormalised sum into a token's output.
  void merge(int64_t token, const float* sum, float round_peak, float round_total) {
    const float peak = std::max(logsumexp[token], round_peak);
    const float old = std::exp(logsumexp[token] - peak), fresh = std::exp(round_peak - peak);
    const float total = old + fresh * round_total, keep = old / total, take = fresh / total;
    float* row = out.row(head, token);
    for (int64_t d = 0, dim = p.dim; d < dim; d++) row[d] = keep * row[d] + take * sum[d];
    logsumexp[token] = peak + std::log(total);
  }

  void exponentiate(int lane, float* peaks, float* totals) {
    Floats peak = splat(-INFINITY), total = {};
    for (int64_t j = 0; j < n_keys; j++) {
      float* logit = weights + j * TILE + lane;
      at(logit) = select(visible(j, lane), at(logit), splat(-INFINITY));
      peak = larger(at(logit), peak);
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

  // Load the tile's rows of `factor * x`, and their transpose into `columns`.
  void load_tile(const Rows& x, int64_t first, float factor, float* rows) {
    for (int64_t i = 0; i < n_queries; i++) x.load(head, order[first + i], rows + i * width);
    std::fill(rows + n_queries * width, rows + TILE * width, 0.f);
    if (factor != 1)
      for (int64_t i = 0; i < TILE * width; i += LANES) at(rows + i) *= factor;
    transpose(rows, width, columns, TILE, TILE, width);
  }

  const Problem& p;
  const bool is_backward;
  const int64_t width, most_keys, capacity;
  std::vector<int32_t> order, starts;
  Buffer keys, values, inverse_norms, grad_keys, grad_values;     // for the window
  Buffer delta;                                                   // for all tokens
  Buffer queries, grads, columns, result, weights, grad_weights;  // for one tile
  const Sums out, grad_q, grad_k, grad_v;
  const int32_t* buckets = nullptr;
  float* logsumexp = nullptr;
  int64_t head = 0, count = 0, n_queries = 0, n_keys = 0;
  int64_t base = 0, retired = 0, low = 0, loaded = 0;  // places in the sorted order, ascending
  alignas(64) int32_t from[TILE], to[TILE], self[TILE], query_keys[TILE];
};

}  // namespace

extern "C" int attend(const Problem* p, int backward) { return for_each_head<Head>(*p, backward); }
