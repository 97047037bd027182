// Attention, a chunk of keys at a time. Prompts and single tokens take the same path.
//
// Chunks lie at fixed positions, each has a softmax of its own, and they are merged in order. A key
// that a query can't see adds an exact zero, so it doesn't matter which queries share a tile.
#pragma once

#include "store.h"

namespace vllm::ISA {

constexpr Size kChunkTiles = kKeyChunk / kKeyTile;

// Keys, counted from their chunk's start.
struct Range {
  Size begin, end;
};

// What the query tile's tokens from `first` to `last` see between them. It may be less than empty.
INLINE Range seen(const Attention& job, Split split, Size first, Size last) {
  const Size start = split.chunk * kKeyChunk, position = split.q_tile->position;
  const Size begin = job.chunked ? (position + first) / job.window * job.window
                                 : position + first + 1 - job.window;
  const Size end = min(position + last + (job.bidirectional ? job.window : 1), split.q_tile->end);
  return {max(begin - start, 0), min(end - start, kKeyChunk)};
}

template <class T>
struct Chunk {
  const T* tiles[kChunkTiles];
  Range held;  // What any of the query tile's queries sees.
  Size width;

  Chunk(const Attention& job, Split split)
      : held(seen(job, split, 0, split.q_tile->count - 1)), width(job.width) {
    const Size start = split.chunk * kKeyChunk;
    for (Size tile = held.begin / kKeyTile; tile * kKeyTile < held.end; tile++) {
      tiles[tile] = key_tile<T>(job, *split.q_tile, split.kv_head, start + tile * kKeyTile);
    }
  }

  // These clamp, so that a register tile may overhang. What it computes there is never used.
  INLINE const T* tile(Size key) const {
    return tiles[std::size_t(max(held.begin, min(key, held.end - 1))) / kKeyTile];
  }
  INLINE const T* keys(Size key) const { return tile(key) + (key & (kKeyTile - 1)) * Dot<T>::kDepth; }
  INLINE const T* values(Size key) const {
    return tile(key) + (kKeyTile + (key & (kKeyTile - 1))) * width;
  }
};

// This and `pv` fetch the same places of `next` as they read, unless it is null.
template <class T, int Rows>
INLINE void qk(const Chunk<T>& chunk, const Chunk<T>* next, Range keys,
                  const typename Dot<T>::Operand* queries, float scale,
                  float (*scores)[kKeyChunk + kPanel]) {
  using Tile = Tile<T, Rows>;
  const Size width = chunk.width;
  for (Size key = keys.begin / kKeyTile * kKeyTile; key < keys.end; key += Tile::kWidth) {
    const T *columns[Tile::kVectors], *ahead[Tile::kVectors] = {};
    UNROLL for (int v = 0; v < Tile::kVectors; v++) {
      columns[v] = chunk.keys(key + v * kLanes);
      if (next) ahead[v] = next->keys(key + v * kLanes);
    }
    Tile tile;
    tile.clear();
    for (Size i = 0; i < width; i += Dot<T>::kDepth) {
      if (next) {
        UNROLL for (int v = 0; v < Tile::kVectors; v++) prefetch(ahead[v] + i * kKeyTile);
      }
      tile.add(queries + i, width,
               [&](int v) { return Dot<T>::weights(columns[v] + i * kKeyTile); });
    }
    tile.each([&](Floats& total, int row, int i) { store(scores[row] + key + i, total * scale); });
  }
}

// Soft caps, ALiBi and relative biases. The query's position is counted as the keys are.
__attribute__((noinline)) inline void edit_scores(const Attention& job, float* scores, Range keys,
                                           Size head, Size position) {
  for (Size key = keys.begin / kKeyTile * kKeyTile; key < keys.end; key += kLanes) {
    Floats x = load(scores + key);
    if (job.soft_cap) x = job.soft_cap * tanh(x / job.soft_cap);
    if (job.slopes) x += job.slopes[head] * __builtin_convertvector(indices(key - position), Floats);
    store(scores + key, x);
  }
  if (!job.bias) return;
  const float* bias = job.bias + head * (2 * job.reach + 1) + job.reach;
  for (Size key = keys.begin; key < keys.end; key++) {
    scores[key] += bias[min(max(key - position, -job.reach), job.reach)];
  }
}

// Weights for all of `keys`, which are zero outside `own`.
template <class Operand>
__attribute__((noinline)) void softmax(float* scores, Range keys, Range own, Operand* weights,
                                      float* tail) {
  const Size first = keys.begin / kKeyTile * kKeyTile;
  Floats top = splat(-kInfinity), total = {};
  for (Size key = first; key < keys.end; key += kLanes) {
    Floats x = load(scores + key);
    if (key < own.begin || key + kLanes > own.end) {
      x = indices(key) >= std::int32_t(own.begin) ? x : splat(-kInfinity);
      x = indices(key) < std::int32_t(own.end) ? x : splat(-kInfinity);
      store(scores + key, x);
    }
    top = vmax(top, x);
  }
  const float most = reduce_max(top), shift = most == -kInfinity ? 0 : most;
  for (Size key = first; key < keys.end; key += kLanes) {
    Floats weight = exp(load(scores + key) - shift);
    total += weight;
    store(weights + key, weight);
  }
  tail[0] = most;
  tail[1] = sum(total);
}

template <class T, int Rows>
INLINE void pv(const Chunk<T>& chunk, const Chunk<T>* next, Range keys,
                const typename Dot<T>::Operand* weights, float* partial) {
  using Tile = Tile<T, Rows>;
  constexpr int kDepth = Dot<T>::kDepth;
  const Size width = chunk.width, whole = keys.end / kDepth * kDepth;
  for (Size column = 0; column < width; column += Tile::kWidth) {
    Size offsets[Tile::kVectors];
    UNROLL for (int v = 0; v < Tile::kVectors; v++) {
      offsets[v] = min(column + v * kLanes, width - kLanes) * kDepth;
    }
    Tile tile;
    tile.clear();
    for (Size key = keys.begin / kDepth * kDepth; key < whole;) {
      const T *from = chunk.values(key), *ahead = next ? next->values(key) : from;
      const Size stop = min(whole, (key / kKeyTile + 1) * kKeyTile);
      for (; key < stop; key += kDepth, from += kDepth * width, ahead += kDepth * width) {
        if (next) {
          UNROLL for (int v = 0; v < Tile::kVectors; v++) prefetch(ahead + offsets[v]);
        }
        tile.add(weights + key, kKeyChunk,
                 [&](int v) { return Dot<T>::weights(from + offsets[v]); });
      }
    }
    if constexpr (kDepth == 2) {
      if (whole < keys.end) {  // The pair's second slot is unwritten, and may hold NaN.
        const T* from = chunk.values(whole);
        tile.add(weights + whole, kKeyChunk,
                 [&](int v) { return Dot<T>::weights(from + offsets[v]) & 0xFFFF; });
      }
    }
    tile.each([&](Floats& total, int row, int i) {
      if (column + i < width) store(partial + row * (width + kPartialTail) + column + i, total);
    });
  }
}

template <class T>
__attribute__((noinline)) void attend_chunk_from(const Attention& job, Split split, Split next_split,
                                              float* partial) {
  const Size group = job.heads / job.kv_heads, width = job.width, stride = width + kPartialTail;
  const Chunk<T> chunk(job, split), following(job, next_split);
  alignas(kCacheLine) float scores[kTileRows][kKeyChunk + kPanel];
  alignas(kCacheLine) typename Dot<T>::Operand weights[kTileRows][kKeyChunk];
  const auto* all = queries<T>(job, split.q_tile->token, split.kv_head);
  for_tiles(split.q_tile->count * group, [&]<int Rows>(Size first) {
    const Range keys = seen(job, split, first / group, (first + Rows - 1) / group);
    float* rows = partial + first * stride;
    if (keys.begin >= keys.end) {
      __builtin_memset(rows, 0, Rows * stride * sizeof(float));
      return;
    }
    const Chunk<T>* next = first == 0 ? &following : nullptr;
    qk<T, Rows>(chunk, next, keys, all + first * width, job.scale, scores);
    for (int row = 0; row < Rows; row++) {
      const Size token = (first + row) / group;
      if (job.soft_cap || job.slopes || job.bias) {
        edit_scores(job, scores[row], keys, split.kv_head * group + (first + row) % group,
             split.q_tile->position + token - split.chunk * kKeyChunk);
      }
      softmax(scores[row], keys, seen(job, split, token, token), weights[row],
             rows + row * stride + width);
    }
    pv<T, Rows>(chunk, next, keys, weights[0], rows);
  });
}

template <class T>
void attend_chunk(const Attention& job, Split split, Split next, float* partial) {
  with_cache<T>(job, [&]<class Cached>() { attend_chunk_from<Cached>(job, split, next, partial); });
}

// A query that saw no key has weights that sum to zero.
inline void merge(float* partial, const float* next, Size queries, Size width) {
  const Size stride = width + kPartialTail;
  for (; queries; queries--, partial += stride, next += stride) {
    if (next[width + 1] == 0) continue;
    if (partial[width + 1] == 0) {
      convert(next, partial, width + 2);
      continue;
    }
    const Floats old = splat(partial[width]), fresh = splat(next[width]), top = vmax(old, fresh);
    const Floats keep = exp(old - top), take = exp(fresh - top);
    for (Size i = 0; i < width; i += kLanes) {
      store(partial + i, fma(load(partial + i), keep, load(next + i) * take));
    }
    partial[width] = top[0];
    partial[width + 1] = partial[width + 1] * keep[0] + next[width + 1] * take[0];
  }
}

template <class T>
void finish(const Attention& job, const QueryTile& q_tile, Size kv_head, const float* partial) {
  const Size group = job.heads / job.kv_heads, dim = job.head_dim;
  for (Size token = q_tile.token; token < q_tile.token + q_tile.count; token++) {
    T* out = static_cast<T*>(job.out) + (token * job.heads + kv_head * group) * dim;
    for (Size head = 0; head < group; head++, out += dim, partial += job.width + kPartialTail) {
      float total = partial[job.width + 1];
      if (job.sinks) total += exp(splat(job.sinks[kv_head * group + head] - partial[job.width]))[0];
      const float gain = job.value_scale / total;
      for (Size i = 0; i < dim; i += kLanes) store(out + i, load(partial + i) * gain, dim - i);
    }
  }
}

}  // namespace vllm::ISA
