// Mamba-2's scan, for one head of one request.
//
// The rows of a state depend on no other. So a few at a time go through a tile of tokens, and the
// state crosses the caches once for a tile.
#pragma once

#include "recurrent.h"

namespace vllm::ISA {

constexpr int kSsdRows = 4;

// Up to kStateTokens tokens' inputs, as floats. Their results replace `x`.
struct SsdTile {
  Size count;
  float *x, *B, *C;
  float delta[kStateTokens], decay[kStateTokens];
};

template <class T>
INLINE void read_tile(const Ssd& job, Size head, Size token, SsdTile& tile) {
  const Size dim = job.head_dim, size = job.size, shared = head / job.heads_per_group * size;
  for (Size t = 0; t < tile.count; t++) {
    auto row = [&](StridedRows rows) { return row_of<T>(rows, token + t); };
    convert(row(job.x) + head * dim, tile.x + t * dim, dim);
    convert(row(job.B) + shared, tile.B + t * size, size);
    convert(row(job.C) + shared, tile.C + t * size, size);
    const Floats step = softplus(load(row(job.dt) + head, 1) + job.dt_bias[head]);
    const Floats delta = vmin(vmax(step, splat(job.least_step)), splat(job.greatest_step));
    tile.delta[t] = delta[0];
    tile.decay[t] = decay_of(job.A[head] * delta);
  }
}

// `Count` rows, from `row` on, take a tile's tokens. `to` may be `from`.
template <int Count>
INLINE void scan_rows(const Ssd& job, float skip, const SsdTile& tile, Size row, const float* from,
                      float* to) {
  const Size size = job.size;
  from += row * size, to += row * size;
  for (Size t = 0; t < tile.count; t++, from = to) {
    float* x = tile.x + t * job.head_dim + row;
    const float *B = tile.B + t * size, *C = tile.C + t * size;
    const Floats decay = splat(tile.decay[t]);
    Floats written[Count], read[Count] = {};
    UNROLL for (int r = 0; r < Count; r++) written[r] = splat(tile.delta[t] * x[r]);
    auto update = [&](Size i, Size lanes) __attribute__((always_inline)) {
      const Floats b = load(B + i, lanes), c = load(C + i, lanes);
      UNROLL for (int r = 0; r < Count; r++) {
        const Floats cells = fma(written[r], b, load(from + r * size + i, lanes) * decay);
        store(to + r * size + i, cells, lanes);
        read[r] = fma(cells, c, read[r]);
      }
    };
    Size i = 0;
    for (; i + kLanes <= size; i += kLanes) update(i, kLanes);
    if (i < size) update(i, size - i);
    UNROLL for (int r = 0; r < Count; r++) x[r] = sum(read[r]) + skip * x[r];
  }
}

template <class T>
void ssd(const Ssd& job, const Span& span, Size head, float* scratch) {
  const Size dim = job.head_dim, cells = dim * job.size;
  SsdTile tile{0, scratch, scratch + kStateTokens * dim, scratch + kStateTokens * (dim + job.size)};
  auto advance = [&](Size token, Size count, const float* from, float* to) {
    tile.count = count;
    read_tile<T>(job, head, token, tile);
    Size row = 0;
    for (; row + kSsdRows <= dim; row += kSsdRows) {
      scan_rows<kSsdRows>(job, job.D[head], tile, row, from, to);
    }
    for (; row < dim; row++) scan_rows<1>(job, job.D[head], tile, row, from, to);
    for (Size t = 0; t < count; t++) {
      T* out = static_cast<T*>(job.out) + ((token + t) * job.heads + head) * dim;
      convert(tile.x + t * dim, out, dim);
    }
  };
  for_state_tiles(span, job.state + head * cells, job.heads * cells, cells, advance);
}

}  // namespace vllm::ISA
