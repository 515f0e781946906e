// The gated delta rule on the CPU; spec.py states what it computes, cpu.py calls it.
//
// A head's state fits the first cache, so tokens go one by one, which takes fewer operations than
// chunks do. With S' for the state after the decay a, and b for the rate:
//
//   S' = a S       e = v - k.S'       S = S' + k (b e)       out = q.S
//
// The backward pass repeats this once, and keeps each e and the state before every BLOCK tokens.
// Then it takes the blocks from last to first. With G for the gradient of S, and G' for that of S':
//
//   G += q grad_out       grad_v = b k.G       grad_b = (k.G).e       G' = G - k grad_v
//   grad_k = G.(b e) - S'.grad_v       grad_q = S.grad_out       G = a G'
//
// A product with a matrix's columns runs on a transposed copy, which follows the same recurrence.

#include "../heads.h"

struct Problem : Shape {  // mirrors the structure in cpu.py
  double norm_floor;
  const float *log_decay, *rate;
  float* state;  // updated in place by the forward pass
  Rows q, k, v, out, grad_q, grad_k, grad_v;  // backwards, `out` is the gradient of the output
  float *grad_log_decay, *grad_rate, *grad_state;  // the last is updated in place
};

namespace {

constexpr int64_t BLOCK = 64;

struct Outer {  // adds factor * x y
  float factor;
  const float *x, *y;
};

struct Read {  // result = x.M
  const float* x;
  float* result;
};

class Head {
 public:
  Head(const Problem& problem, bool backward)
      : p(problem),
        width(round_up(p.dim, TILE)),
        size(width * width),
        state(size), turned(backward * size), grad(backward * size),
        snapshots(backward * (p.length / BLOCK + 2) * size),
        errors((backward ? p.length : 1) * width),
        queries(BLOCK * width), keys((BLOCK + 1) * width), rows(BLOCK * width),
        grad_values(backward * BLOCK * width), grad_keys(backward * BLOCK * width),
        first_read(width), second_read(width) {}

  void forward(HeadIndex index) {
    head = index;
    exchange<true>(p.state, state);
    for (first = 0; first < p.length; first += BLOCK) advance<false>();
    exchange<false>(p.state, state);
  }

  void backward(HeadIndex index) {
    head = index;
    exchange<true>(p.state, state);
    for (first = 0; first < p.length; first += BLOCK) {
      std::copy_n(+state, size, snapshots + first / BLOCK * size);
      advance<true>();
    }
    std::copy_n(+state, size, snapshots + first / BLOCK * size);
    exchange<true>(p.grad_state, grad);
    for (first -= BLOCK; first >= 0; first -= BLOCK) retreat();
    exchange<false>(p.grad_state, grad);
  }

 private:
  // Take the state across a block. One pass over it writes a token and reads for the next.
  template <bool BACKWARD>
  void advance() {
    load_block(p.v, !BACKWARD);
    float* const known = first_read;
    pass<0, 1>(state, 1, {}, {{keys, known}});
    for (int64_t t = 0; t < count; t++) {
      float *error = errors + (BACKWARD ? first + t : 0) * width, *value = rows + t * width;
      for (int64_t d = 0; d < width; d += LANES)
        at(error + d) = at(value + d) - decays[t] * at(known + d);
      const Outer written{rates[t], keys + t * width, error};
      const Read next{keys + (t + 1) * width, known};
      if (BACKWARD) {
        pass<1, 1>(state, decays[t], {written}, {next});
      } else {
        pass<1, 2>(state, decays[t], {written}, {next, {queries + t * width, value}});
        p.out.store(head, first + t, value);
      }
    }
  }

  // Take the state's gradient back across a block, and store the gradients of its tokens.
  void retreat() {
    load_block(p.out, true);
    const float *before = snapshots + first / BLOCK * size, *error = errors + first * width;
    // grad_log_decay is the sum of G' * S'. From one token to the next, it changes by products of
    // vectors alone. It is taken afresh for each block, so that rounding does not pile up.
    float grad_log_decay = dot(grad, before + size, size), changes[BLOCK];

    transpose(grad, width, turned, width, width, width);
    for (int64_t t = count - 1; t >= 0; t--) {
      const int64_t own = t * width, later = std::min(t + 1, count - 1) * width;
      const float decay = t + 1 < count ? decays[t + 1] : 1, erased = t + 1 < count ? -decay : 0;
      const float* undone = t + 1 < count ? grad_values + later : rows + own;  // finite, if unused
      pass<2, 1>(grad, decay, {{erased, keys + later, undone}, {1, queries + own, rows + own}},
                 {{keys + own, first_read}});
      pass<2, 1>(turned, decay, {{erased, undone, keys + later}, {1, rows + own, queries + own}},
                 {{error + own, grad_keys + own}});
      p.grad_rate[head * p.length + first + t] = dot(first_read, error + own, width);
      for (int64_t d = 0; d < width; d += LANES) {
        at(grad_values + own + d) = rates[t] * at(first_read + d);
        at(grad_keys + own + d) *= rates[t];
      }
      p.grad_v.store(head, first + t, grad_values + own);
    }
    pass<1, 0>(grad, decays[0], {{-decays[0], keys, grad_values}}, {});

    transpose(before, width, turned, width, width, width);
    float *const grad_query = first_read, *const recalled = second_read;
    pass<0, 1>(turned, 1, {}, {{grad_values, recalled}});
    for (int64_t t = 0; t < count; t++) {
      const int64_t own = t * width;
      float *key = keys + own, *grad_key = grad_keys + own;
      changes[t] = -dot(key, grad_key, width) - decays[t] * dot(key, recalled, width);
      for (int64_t d = 0; d < width; d += LANES) at(grad_key + d) -= decays[t] * at(recalled + d);
      store_through_norm(p.grad_k, t, key, grad_key, key_scales[t]);
      const float* next = grad_values + std::min(t + 1, count - 1) * width;
      pass<1, 2>(turned, decays[t], {{rates[t], error + own, key}},
                 {{rows + own, grad_query}, {next, recalled}});
      changes[t] += store_through_norm(p.grad_q, t, queries + own, grad_query, query_scales[t]);
    }
    for (int64_t t = count - 1; t >= 0; t--)
      p.grad_log_decay[head * p.length + first + t] = grad_log_decay += changes[t];
  }

  // M = decay * M + the outer products, and then the reads, all in one pass over M.
  template <int WRITES, int READS>
  void pass(float* matrix, float decay, const std::initializer_list<Outer> given_writes,
            const std::initializer_list<Read> given_reads) const {
    const Outer* const writes = given_writes.begin();
    const Read* const reads = given_reads.begin();
    const int64_t stride = width, height = round_up(p.dim, 2);
    for (int64_t n = 0; n < stride; n += TILE) {
      const float *write_x[2], *read_x[2];
      Floats y[2][2], sums[2][2][2] = {};  // two rows at a time, so that no sum waits for itself
      for (int w = 0; w < WRITES; w++) {
        write_x[w] = writes[w].x;
        for (int h = 0; h < 2; h++) y[w][h] = writes[w].factor * at(writes[w].y + n + h * LANES);
      }
      for (int r = 0; r < READS; r++) read_x[r] = reads[r].x;
      for (int64_t m = 0; m < height; m += 2)
#pragma GCC unroll 2
        for (int i = 0; i < 2; i++) {
          float* row = matrix + (m + i) * stride + n;
          Floats left = at(row), right = at(row + LANES);
          if (WRITES) left *= decay, right *= decay;
          for (int w = 0; w < WRITES; w++) {
            left += write_x[w][m + i] * y[w][0];
            right += write_x[w][m + i] * y[w][1];
          }
          for (int r = 0; r < READS; r++) {
            sums[r][i][0] += read_x[r][m + i] * left;
            sums[r][i][1] += read_x[r][m + i] * right;
          }
          if (WRITES) at(row) = left, at(row + LANES) = right;
        }
      for (int r = 0; r < READS; r++)
        for (int h = 0; h < 2; h++)
          at(reads[r].result + n + h * LANES) = sums[r][0][h] + sums[r][1][h];
    }
  }

  // The block's gates, its keys and queries at unit length, and `rows` from `third`.
  void load_block(const Rows& third, bool with_queries) {
    count = std::min(BLOCK, p.length - first);
    rates = p.rate + head * p.length + first;
    for (int64_t t = 0; t < count; t += LANES)
      at(decays + t) = exp_lanes(read_lanes(p.log_decay + head * p.length + first + t, count - t));
    for (int64_t t = 0; t < count; t++) {
      for (const Rows* x : {&p.q, &p.k, &third})
        x->prefetch(head, std::min(first + t + 16, p.length - 1));
      std::fill(rows + t * width + p.dim, rows + (t + 1) * width, 0.f);
      third.load(head, first + t, rows + t * width);
      key_scales[t] = load_unit(p.k, t, keys + t * width);
      if (with_queries) query_scales[t] = load_unit(p.q, t, queries + t * width);
    }
  }

  float load_unit(const Rows& x, int64_t t, float* row) const {
    x.load(head, first + t, row);
    const float scale = 1 / std::sqrt(dot(row, row, width) + float(p.norm_floor));
    for (int64_t d = 0, n = p.dim; d < n; d += LANES)  // no NaN into the padding
      write_lanes(row + d, n - d, at(row + d) * scale);
    return scale;
  }

  // From the gradient of a unit vector to that of its source. Returns their product.
  float store_through_norm(const Rows& to, int64_t t, const float* unit, float* grad, float scale) {
    const float along = dot(grad, unit, width);
    for (int64_t d = 0; d < width; d += LANES)
      at(grad + d) = (at(grad + d) - along * at(unit + d)) * scale;
    to.store(head, first + t, grad);
    return along;
  }

  // Between the caller's dense array and a matrix that is padded with zeros.
  template <bool IN>
  void exchange(float* all, float* matrix) const {
    if (IN) std::fill_n(matrix, size, 0.f);
    for (int64_t m = 0; m < p.dim; m++) {
      float *theirs = all + (head * p.dim + m) * p.dim, *ours = matrix + m * width;
      IN ? std::copy_n(theirs, p.dim, ours) : std::copy_n(ours, p.dim, theirs);
    }
  }

  const Problem& p;
  const int64_t width, size;
  Buffer state, turned, grad;                            // [width][width]
  Buffer snapshots, errors;                              // for all tokens
  Buffer queries, keys, rows, grad_values, grad_keys;    // for a block
  Buffer first_read, second_read;
  HeadIndex head = {};
  int64_t first = 0, count = 0;
  const float* rates = nullptr;
  alignas(64) float decays[BLOCK], key_scales[BLOCK], query_scales[BLOCK];
};

}  // namespace

extern "C" int attend(const Problem* p, int backward) { return for_each_head<Head>(*p, backward); }
