// LSH's hashing on the CPU, with a token in each SIMD lane; spec.py states what it computes.

#include "../heads.h"

struct Problem : Shape {  // mirrors the structure in cpu.py
  int64_t rounds, n_directions;
  const int64_t* factors;
  int64_t n_factors;
  const float* rotations;
  int32_t* buckets;
  Rows q;
};

namespace {

class Head {
 public:
  Head(const Problem& problem, bool)
      : p(problem),
        width(round_up(p.dim, LANES)),
        height(round_up(p.rounds * p.n_directions, ROWS)),
        directions(height * p.dim), rows(TILE * width), columns(width * TILE),
        projected(height * TILE) {
    std::copy_n(p.rotations, p.rounds * p.n_directions * p.dim, +directions);
  }

  void forward(HeadIndex head) {
    for (int64_t first = 0; first < p.length; first += TILE) {
      const int64_t count = std::min<int64_t>(TILE, p.length - first);
      for (int64_t i = 0; i < count; i++) p.q.load(head, first + i, rows + i * width);
      for (int64_t i = first + TILE; i < std::min(p.length, first + 2 * TILE); i++)
        p.q.prefetch(head, i);
      transpose(rows, width, columns, TILE, TILE, width);
      multiply<false>(directions, p.dim, 1, columns, projected, height, TILE, p.dim);
      for (int64_t round = 0; round < p.rounds; round++) {
        const float* values = projected + round * p.n_directions * TILE;
        const Ints found[] = {buckets(values), buckets(values + LANES)};
        std::memcpy(p.buckets + (head * p.rounds + round) * p.length + first, found, 4 * count);
      }
    }
  }

  void backward(HeadIndex) {}  // buckets have no gradient

 private:
  // One digit for each factor: 2 * index + (value < 0) of the value with the largest magnitude.
  Ints buckets(const float* values) const {
    Ints number = {};
    for (int64_t f = 0; f < p.n_factors; f++) {
      const int32_t factor = p.factors[f];
      Floats largest = splat(-1);
      Ints digit = {};
      for (int32_t code = 0; code < factor; code += 2, values += TILE) {
        const Floats x = at(values), size = larger(x, -x);
        digit = size > largest ? code - (x < 0) : digit;  // a true comparison gives -1
        largest = larger(size, largest);
      }
      number = number * factor + digit;
    }
    return number;
  }

  const Problem& p;
  const int64_t width, height;
  Buffer directions, rows, columns, projected;
};

}  // namespace

extern "C" int attend(const Problem* p, int backward) { return for_each_head<Head>(*p, backward); }
