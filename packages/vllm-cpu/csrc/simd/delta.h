// The gated delta rule, for one value head of one request.
//
// A row of the state belongs to one feature of the values, and depends on no other row. So a few
// rows at a time go through a tile of tokens, and the state crosses the caches once for a tile.
#pragma once

#include "gates.h"
#include "recurrent.h"

namespace vllm::ISA {

// Up to kStateTokens tokens' inputs, as floats. Their results replace `values`.
struct DeltaTile {
  Size count;
  float *queries, *keys, *values;
  float beta[kStateTokens], decay[kStateTokens], overlap[kStateTokens];  // The last is q . k.
};

// `x`, scaled to `length`.
template <class T>
INLINE void direction(const T* x, float* out, Size size, float length) {
  Floats squares = {};
  for (Size i = 0; i < size; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  const float factor = length / __builtin_sqrtf(sum(squares) + 1e-6f);
  for (Size i = 0; i < size; i += kLanes) store(out + i, load(x + i) * factor);
}

template <class T>
INLINE void read_tile(const DeltaRule& job, Size head, Size token, DeltaTile& tile) {
  const Size size = job.key_dim, keys = job.key_heads * size;
  const Size key_head = head / (job.value_heads / job.key_heads);
  for (Size t = 0; t < tile.count; t++) {
    const T* qkv = row_of<T>(job.qkv, token + t);
    float *q = tile.queries + t * size, *k = tile.keys + t * size;
    direction(qkv + key_head * size, q, size, 1 / __builtin_sqrtf(size));
    direction(qkv + keys + key_head * size, k, size, 1);
    convert(qkv + 2 * keys + head * job.value_dim, tile.values + t * job.value_dim, job.value_dim);
    Floats products = {};
    for (Size i = 0; i < size; i += kLanes) products = fma(load(q + i), load(k + i), products);
    tile.overlap[t] = sum(products);

    if (!job.A) {
      const float* rates = row_of<float>(job.ba, token + t) + head;
      tile.beta[t] = rates[0];
      tile.decay[t] = decay_of(splat(rates[job.value_heads]));
      continue;
    }
    const T* b = row_of<T>(job.ba, token + t) + head;
    const Floats a = load(b + job.value_heads, 1) + job.dt_bias[head];
    tile.decay[t] = decay_of(job.A[head] * softplus(a));
    tile.beta[t] = sigmoid(load(b, 1))[0];
  }
}

// kDeltaRows rows take one token. `to` may be `from`.
INLINE void update_rows(const float* from, float* to, Size size, const DeltaTile& tile, Size t,
                        float* values) {
  const float *q = tile.queries + t * size, *k = tile.keys + t * size, decay = tile.decay[t];
  Floats by_key[kDeltaRows] = {}, by_query[kDeltaRows] = {}, change[kDeltaRows];
  for (Size i = 0; i < size; i += kLanes) {
    const Floats key = load(k + i), query = load(q + i);
    UNROLL for (int r = 0; r < kDeltaRows; r++) {
      const Floats cells = load(from + r * size + i);
      by_key[r] = fma(cells, key, by_key[r]);
      by_query[r] = fma(cells, query, by_query[r]);
    }
  }
  UNROLL for (int r = 0; r < kDeltaRows; r++) {
    const float delta = tile.beta[t] * (values[r] - decay * sum(by_key[r]));
    values[r] = decay * sum(by_query[r]) + delta * tile.overlap[t];
    change[r] = splat(delta);
  }
  for (Size i = 0; i < size; i += kLanes) {
    const Floats key = load(k + i);
    UNROLL for (int r = 0; r < kDeltaRows; r++) {
      store(to + r * size + i, fma(change[r], key, load(from + r * size + i) * decay));
    }
  }
}

template <class T>
void delta_rule(const DeltaRule& job, const Span& span, Size head, float* scratch) {
  const Size size = job.key_dim, rows = job.value_dim, cells = rows * size;
  DeltaTile tile{0, scratch, scratch + kStateTokens * size, scratch + 2 * kStateTokens * size};
  auto advance = [&](Size token, Size count, const float* from, float* to) {
    tile.count = count;
    read_tile<T>(job, head, token, tile);
    for (Size row = 0; row < rows; row += kDeltaRows) {
      for (Size t = 0; t < count; t++) {
        update_rows((t ? to : from) + row * size, to + row * size, size, tile, t,
                    tile.values + t * rows + row);
      }
    }
    for (Size t = 0; t < count; t++) {
      T* out = static_cast<T*>(job.out) + ((token + t) * job.value_heads + head) * rows;
      if (!job.A) {
        convert(tile.values + t * rows, out, rows);
        continue;
      }
      const T* gate = row_of<T>(job.gate, token + t) + head * rows;
      normalize_gated(tile.values + t * rows, gate, static_cast<const T*>(job.gains), out, rows,
                      job.eps, false);
    }
  };
  for_state_tiles(span, job.state + head * cells, job.value_heads * cells, cells, advance);
}

}  // namespace vllm::ISA
