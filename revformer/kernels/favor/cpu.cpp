// The causal FAVOR+ scan on the CPU; spec.py states what it computes, cpu.py calls it.
//
// A head goes through its tokens in chunks of TILE, one token to a SIMD lane, and a chunk's
// features never leave the cache. With i for queries, j for keys and f for features:
//
//   sums[f]  = sum over keys before the chunk of phi_k[f][j] [v_j, 1] exp(log_scale_j - border)
//   total_i  = exp(border - peak_i) phi_q[:][i] . sums
//              + sum over j <= i in the chunk of phi_q[:][i] . phi_k[:][j] [v_j, 1] decay(j, i)
//
// where peak_i is the largest log-scale up to i, border is that before the chunk, and decay(j, i)
// is exp(log_scale_j - peak_i). The backward pass repeats this scan for the queries' gradients,
// and then runs its mirror image, from the last chunk to the first, for those of keys and values.

#include "../heads.h"

struct Problem : Shape {  // mirrors the structure in cpu.py
  int64_t n_features, is_relu;
  double relu_floor, no_key;
  const float* features;
  const bool* mask;
  float *sums, *log_scale, *grad_sums, *denominators;  // the state is updated in place
  Rows q, k, v, out, grad, grad_q, grad_k, grad_v;
};

namespace {

class Head {
 public:
  Head(const Problem& problem, bool backward)
      : p(problem),
        m(round_up(p.n_features, ROWS)),
        width(round_up(p.dim, TILE)),
        stride(width + LANES),
        norm_factor(1 / std::sqrt(float(p.dim))),
        directions(m * width), sums(m * stride), borders(backward * (p.length / TILE + 1)),
        rows(TILE * stride), values(TILE * stride), grads(TILE * stride),
        columns(stride * TILE), key_columns(width * TILE), result(stride * TILE),
        phi_q(m * TILE), phi_k(m * TILE), grad_phi(m * TILE), pairs(TILE * TILE) {
    for (int64_t f = 0; f < p.n_features; f++)
      for (int64_t d = 0; d < p.dim; d++)
        directions[f * width + d] = p.features[f * p.dim + d] * std::sqrt(norm_factor);
  }

  void forward(HeadIndex index) {
    head = index;
    exchange<true>(p.sums);
    border = p.log_scale[head];
    for (first = 0; first < p.length; first += TILE) {
      begin_chunk();
      multiply<false>(sums, 1, stride, phi_q, result, width + 1, TILE, m);
      scale_lanes(result, width + 1, query_weights);
      multiply<false>(phi_k, 1, TILE, phi_q, pairs, TILE, TILE, m);
      decay_keys_by_queries();
      multiply<true>(values, 1, stride, pairs, result, width + 1, TILE, TILE);
      alignas(64) float inverse[TILE];
      for (int i = 0; i < TILE; i++) {
        const float total = result[width * TILE + i], denominator = total + (total < 1e-30f);
        inverse[i] = 1 / denominator;
        if (i < count) p.denominators[head * p.length + first + i] = denominator;
      }
      scale_lanes(result, width, inverse);
      store(p.out);
      absorb(phi_k, values, key_weights);
      border = peak[TILE - 1];
    }
    exchange<false>(p.sums);
    p.log_scale[head] = border;
  }

  void backward(HeadIndex index) {
    head = index;
    exchange<true>(p.sums);
    border = p.log_scale[head];
    for (first = 0; first < p.length; first += TILE) {
      borders[first / TILE] = border;
      begin_chunk();
      load_grads();
      differentiate_queries();
      absorb(phi_k, values, key_weights);
      border = peak[TILE - 1];
    }
    exchange<true>(p.grad_sums);  // from here on, `sums` is the gradient of the sums
    for (first -= TILE; first >= 0; first -= TILE) {
      border = borders[first / TILE];
      begin_chunk();
      load_grads();
      differentiate_keys_and_values();
      absorb(phi_q, grads, query_weights);
    }
    exchange<false>(p.grad_sums);
  }

 private:
  void differentiate_queries() {
    transpose(grads, stride, columns, TILE, TILE, stride);
    multiply<false>(values, stride, 1, columns, pairs, TILE, TILE, width + 1);
    decay_keys_by_queries();
    scale_lanes(columns, width + 1, query_weights);
    multiply<false>(sums, stride, 1, columns, grad_phi, m, TILE, width + 1);
    multiply<true>(phi_k, TILE, 1, pairs, grad_phi, m, TILE, TILE);
    pull_back(phi_q, false);
    store(p.grad_q);
  }

  void differentiate_keys_and_values() {
    multiply<false>(sums, 1, stride, phi_k, result, width, TILE, m);
    scale_lanes(result, width, key_weights);
    multiply<false>(phi_q, 1, TILE, phi_k, pairs, TILE, TILE, m);
    decay_queries_by_keys();
    multiply<true>(grads, 1, stride, pairs, result, width, TILE, TILE);
    store(p.grad_v);

    transpose(values, stride, columns, TILE, TILE, stride);
    multiply<false>(grads, stride, 1, columns, pairs, TILE, TILE, width + 1);
    decay_queries_by_keys();
    scale_lanes(columns, width + 1, key_weights);
    multiply<false>(sums, stride, 1, columns, grad_phi, m, TILE, width + 1);
    multiply<true>(phi_q, TILE, 1, pairs, grad_phi, m, TILE, TILE);
    pull_back(phi_k, true);
    store(p.grad_k);
  }

  // Load a chunk; find its features, and the factors that relate it to the sums on either side.
  void begin_chunk() {
    count = std::min<int64_t>(TILE, p.length - first);
    alignas(64) float unused[TILE];
    load(p.q, rows);
    transpose(rows, stride, columns, TILE, TILE, width);
    map_features(columns, phi_q, unused);
    load(p.k, rows);
    transpose(rows, stride, key_columns, TILE, TILE, width);
    map_features(key_columns, phi_k, log_scale);
    load(p.v, values);
    for (int j = 0; j < TILE; j++) {
      const bool is_real = j < count && (!p.mask || p.mask[head.sequence * p.length + first + j]);
      const float* key = rows + j * stride;
      if (!p.is_relu) log_scale[j] -= 0.5f * norm_factor * dot(key, key, width);
      if (!is_real) log_scale[j] = p.no_key;
      values[j * stride + width] = is_real;
      peak[j] = std::max(j ? peak[j - 1] : border, log_scale[j]);
    }
    for (int lane = 0; lane < TILE; lane += LANES) {
      at(query_weights + lane) = exp_lanes(border - at(peak + lane));
      at(key_weights + lane) = exp_lanes(at(log_scale + lane) - peak[TILE - 1]);
    }
    for (int64_t token = first + TILE; token < std::min(p.length, first + 2 * TILE); token++)
      for (const Rows* x : {&p.q, &p.k, &p.v, &p.out, &p.grad}) x->prefetch(head, token);
  }

  // The gradient of [numerator, denominator], one row for each query.
  void load_grads() {
    load(p.grad, grads);
    load(p.out, rows);
    for (int i = 0; i < TILE; i++) {
      float* grad = grads + i * stride;
      const float inverse = i < count ? 1 / p.denominators[head * p.length + first + i] : 0;
      for (int64_t d = 0; d < width; d += LANES) at(grad + d) *= inverse;
      grad[width] = -dot(grad, rows + i * stride, width);
    }
  }

  // phi[feature][token], divided by exp(shift[token]).
  void map_features(const float* x, float* phi, float* shift) const {
    multiply<false>(directions, width, 1, x, phi, m, TILE, p.dim);
    float* const end = phi + p.n_features * TILE;  // the rows beyond stay zero
    Floats left = splat(p.is_relu ? 0 : -INFINITY), right = left;
    if (p.is_relu) {
      const float floor = p.relu_floor;
      for (float* y = phi; y < end; y += LANES) at(y) = larger(Floats{}, at(y)) + floor;
    } else {
      for (float* y = phi; y < end; y += TILE) {
        left = larger(at(y), left);
        right = larger(at(y + LANES), right);
      }
      for (float* y = phi; y < end; y += TILE) {
        at(y) = exp_lanes(at(y) - left);
        at(y + LANES) = exp_lanes(at(y + LANES) - right);
      }
    }
    at(shift) = left;
    at(shift + LANES) = right;
  }

  // From `grad_phi` to the gradient of the queries or keys, in `result`.
  void pull_back(const float* phi, bool is_key) {
    const float floor = p.relu_floor;
    Floats totals[2] = {};
    for (int64_t f = 0; f < m * TILE; f += TILE)
      for (int half = 0; half < 2; half++) {
        Floats& grad = at(grad_phi + f + half * LANES);
        const Floats y = at(phi + f + half * LANES);
        grad = p.is_relu ? select(y > floor, grad, Floats{}) : grad * y;
        totals[half] += grad;
      }
    multiply<false>(directions, 1, width, grad_phi, result, width, TILE, m);
    if (!is_key || p.is_relu) return;
    for (int64_t d = 0; d < width * TILE; d += LANES)  // through exp(-|k|^2 / 2)
      at(result + d) -= totals[d / LANES % 2] * norm_factor * at(key_columns + d);
  }

  // Move the sums across the chunk: rescale them, and add phi[f][j] * weight[j] * x[j].
  void absorb(const float* phi, float* x, const float* weight) {
    if (const float factor = query_weights[TILE - 1]; factor != 1)
      for (int64_t i = 0; i < m * stride; i += LANES) at(sums + i) *= factor;
    alignas(64) float last[TILE];
    for (int j = 0; j < TILE; j++) {
      for (int64_t d = 0; d < width; d += LANES) at(x + j * stride + d) *= weight[j];
      last[j] = x[j * stride + width] * weight[j];
    }
    multiply<true>(phi, TILE, 1, x, sums, m, width, TILE, stride);
    for (int64_t f = 0; f < m; f++) sums[f * stride + width] += dot(phi + f * TILE, last, TILE);
  }

  void decay_keys_by_queries() {
    for (int j = 0; j < TILE; j++)
      for (int lane = 0; lane < TILE; lane += LANES) {
        Floats& pair = at(pairs + j * TILE + lane);
        const Floats decayed = pair * exp_lanes(log_scale[j] - at(peak + lane));
        pair = select(places(lane) >= j, decayed, Floats{});
      }
  }

  void decay_queries_by_keys() {
    for (int i = 0; i < TILE; i++)
      for (int lane = 0; lane < TILE; lane += LANES) {
        Floats& pair = at(pairs + i * TILE + lane);
        const Floats decayed = pair * exp_lanes(at(log_scale + lane) - peak[i]);
        pair = select(places(lane) <= i, decayed, Floats{});
      }
  }

  static Ints places(int lane) {
    Ints numbers;
    for (int i = 0; i < LANES; i++) numbers[i] = lane + i;
    return numbers;
  }

  static void scale_lanes(float* x, int64_t n_rows, const float* factors) {
    for (int64_t row = 0; row < n_rows; row++)
      for (int lane = 0; lane < TILE; lane += LANES)
        at(x + row * TILE + lane) *= at(factors + lane);
  }

  void load(const Rows& x, float* to) const {
    std::fill_n(to, TILE * stride, 0.f);
    for (int64_t i = 0; i < count; i++) x.load(head, first + i, to + i * stride);
  }

  void store(const Rows& x) {
    transpose(result, TILE, rows, stride, width, TILE);
    for (int64_t i = 0; i < count; i++) x.store(head, first + i, rows + i * stride);
  }

  // Between `sums`, whose denominators stand in column `width`, and the caller's dense array.
  template <bool IN>
  void exchange(float* all) {
    if (IN) std::fill_n(+sums, m * stride, 0.f);
    for (int64_t f = 0; f < p.n_features; f++) {
      float *theirs = all + (head * p.n_features + f) * (p.dim + 1), *ours = sums + f * stride;
      IN ? std::copy_n(theirs, p.dim, ours) : std::copy_n(ours, p.dim, theirs);
      IN ? ours[width] = theirs[p.dim] : theirs[p.dim] = ours[width];
    }
  }

  const Problem& p;
  const int64_t m, width, stride;
  const float norm_factor;
  Buffer directions, sums, borders;
  Buffer rows, values, grads;                         // [token][stride]
  Buffer columns, key_columns, result;                // [dim][token]
  Buffer phi_q, phi_k, grad_phi, pairs;               // [feature or token][token]
  HeadIndex head = {};
  int64_t first = 0, count = 0;
  float border = 0;
  alignas(64) float log_scale[TILE], peak[TILE], query_weights[TILE], key_weights[TILE];
};

}  // namespace

extern "C" int attend(const Problem* p, int backward) { return for_each_head<Head>(*p, backward); }
