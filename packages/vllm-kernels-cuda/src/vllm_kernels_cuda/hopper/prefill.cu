// Prefill attention: for requests with several tokens, over whatever the cache already holds.

#include "attention.cuh"

struct Arguments {
  TensorMap qkv, cache;
  const float* scales;  // Of an 8-bit cache's keys and values.
  const float* sinks;
  const int* table;
  const int4* q_tiles;  // (token, row, position, count)
  const int* q_tile_count;
  u32* counter;
  Half* out;
  int table_columns;

  INLINE int jobs() const { return *q_tile_count * HEADS; }
  INLINE void prefetch_maps() const { prefetch(qkv), prefetch(cache); }
};

// A query tile's heads go side by side, since they share their keys.
struct Source {
  int4 q_tile;
  int head;

  INLINE Source(const Arguments& a, int job) : q_tile(a.q_tiles[job / HEADS]), head(job % HEADS) {}
  INLINE int block(const Arguments& a, int page) {
    return a.table[u64(q_tile.y) * a.table_columns + page];
  }
  template <int KEYS>
  INLINE void load(const Arguments& a, int kind, int block, int shift, u32 to, Barrier& full) {
    int plane = (block * KV_HEADS + head / GROUP) * 2 + kind;
    load_page<KEYS>(to, a.cache, plane, shift, full, cache_policy(false));
  }
};

#include "prefill.cuh"
