// Normalizes and rotates heads, and writes the cache.
#pragma once

#include "rows.h"
#include "tile.h"

namespace vllm::ISA {

// The keys of the tile that holds `position`. Its values follow them.
template <class T>
INLINE T* key_tile(const Attention& job, const QueryTile& q_tile, Size kv_head, Size position) {
  const Size block = q_tile.blocks[position / job.block_size - q_tile.first_column];
  const Size slot = position % job.block_size / kKeyTile * kKeyTile;
  return static_cast<T*>(job.cache) +
         ((block * job.kv_heads + kv_head) * job.block_size + slot) * 2 * job.width;
}

template <class T>
INLINE typename Dot<T>::Operand* queries(const Attention& job, Size token, Size kv_head) {
  const Size group = job.heads / job.kv_heads;
  return static_cast<typename Dot<T>::Operand*>(job.queries) +
         (kv_head * job.tokens + token) * group * job.width;
}

// Leaves the head in `x`, padded with zeros.
template <class T>
void prepare_head(const Attention& job, const T* head, const void* gamma, const float* angles,
                  float* x) {
  convert(head, x, job.head_dim);
  for (Size i = job.head_dim; i < job.width; i++) x[i] = 0;
  if (gamma) {
    normalize<float, T>(x, x, job.head_dim, static_cast<const T*>(gamma), nullptr, job.eps, false);
  }
  const Size half = angles ? job.rotary_dim / 2 : 0;
  if (job.interleaved) {  // A score is the same if queries and keys are reordered alike.
    float* copy = x + job.width;
    convert(x, copy, 2 * half);
    for (Size i = 0; i < half; i++) x[i] = copy[2 * i], x[half + i] = copy[2 * i + 1];
  }
  for (Size i = 0; i < half; i += kLanes) {
    const Size left = half - i;
    Floats cos = load(angles + i, left), sin = load(angles + half + i, left);
    Floats low = load(x + i, left), high = load(x + half + i, left);
    store(x + i, low * cos - high * sin, left);
    store(x + half + i, high * cos + low * sin, left);
  }
}

// Writes `x` in groups of `Group` elements that lie `stride` apart.
template <int Group, class T>
INLINE void scatter(const float* x, float unit, Size width, T* to, Size stride) {
  for (Size i = 0; i < width; i += kLanes) {
    T rounded[kLanes];
    store(rounded, sizeof(T) == 1 ? load(x + i) / unit : load(x + i));
    UNROLL for (int j = 0; j < kLanes; j += Group, to += stride) {
      __builtin_memcpy(to, rounded + j, Group * sizeof(T));
    }
  }
}

// Calls `body<Cached>()` with the type of the cache of a model in T.
template <class T, class Body>
INLINE void with_cache(const Attention& job, Body body) {
  switch (job.cached) {
    case Type::e4m3: return body.template operator()<E4M3>();
    case Type::e5m2: return body.template operator()<E5M2>();
    default: return body.template operator()<T>();
  }
}

template <class T, class Cached>
void store_heads_as(const Attention& job, const QueryTile& q_tile, Size kv_head, float* x) {
  constexpr int kDepth = Dot<Cached>::kDepth;
  const Size dim = job.head_dim, width = job.width, group = job.heads / job.kv_heads;
  const Size heads = job.heads + job.kv_parts * job.kv_heads;
  for (Size i = 0; i < q_tile.count; i++) {
    const Size token = q_tile.token + i, position = q_tile.position + i, slot = position % kKeyTile;
    const T* qkv = static_cast<const T*>(job.qkv) + token * heads * dim;
    const Size rope_row = job.rope_rows ? job.rope_rows[token] : position;
    const float* angles = job.rope ? job.rope + rope_row * job.rotary_dim : nullptr;
    for (Size head = 0; head < group; head++) {
      prepare_head(job, qkv + (kv_head * group + head) * dim, job.q_norm, angles, x);
      convert(x, queries<Cached>(job, token, kv_head) + head * width, width);
    }
    if (job.kv_parts == 0) continue;
    Cached* keys = key_tile<Cached>(job, q_tile, kv_head, position);
    prepare_head(job, qkv + (job.heads + kv_head) * dim, job.k_norm, angles, x);
    scatter<kDepth>(x, job.key_scale, width, keys + slot * kDepth, kKeyTile * kDepth);
    Cached* values = keys + (kKeyTile + slot - slot % kDepth) * width + slot % kDepth;
    prepare_head(job, qkv + (heads - job.kv_heads + kv_head) * dim, nullptr, nullptr, x);
    if (job.value_norm) {
      scale<float>(x, 1 / __builtin_sqrtf(dot<float>(x, x, dim) / dim + job.eps), x, dim);
    }
    scatter<1>(x, job.value_scale, width, values, kDepth);
  }
}

template <class T>
void store_heads(const Attention& job, const QueryTile& q_tile, Size kv_head, float* x) {
  with_cache<T>(job, [&]<class Cached>() { store_heads_as<T, Cached>(job, q_tile, kv_head, x); });
}

}  // namespace vllm::ISA
