// MLA on prompts, over keys and values that were expanded from the cache for some of the heads.

#include "attention.cuh"

struct Arguments {
  TensorMap qkv;
  TensorMap keys, values;  // [page, PAGE, heads * DIM]
  TensorMap k_rope;  // [page, PAGE, 64], which all heads share.
  const int4* q_tiles;  // (token, first page, position, count)
  const int* q_tile_count;
  u32* counter;
  Half* out;
  int first_head, head_count;

  INLINE int jobs() const { return *q_tile_count * head_count; }
  INLINE void prefetch_maps() const {
    prefetch(qkv), prefetch(keys), prefetch(values), prefetch(k_rope);
  }
};

// A head's query tiles go side by side, since they share their keys.
struct Source {
  int4 q_tile;
  int head;

  INLINE Source(const Arguments& a, int job)
      : q_tile(a.q_tiles[job % *a.q_tile_count]), head(a.first_head + job / *a.q_tile_count) {}
  INLINE int block(const Arguments&, int page) { return q_tile.y + page; }
  template <int KEYS>
  INLINE void load(const Arguments& a, int kind, int block, int shift, u32 to, Barrier& full) {
    u64 policy = cache_policy(false);
    UNROLL for (int slice = 0; slice < SLICES; slice++)
      tma_load(to + slice * KEYS * ROW_BYTES, kind ? a.values : a.keys, block, -shift,
               (head - a.first_head) * DIM + slice * 64, full, policy);
    if (!kind) tma_load(to + SLICES * KEYS * ROW_BYTES, a.k_rope, block, -shift, 0, full, policy);
  }
};

#include "prefill.cuh"
