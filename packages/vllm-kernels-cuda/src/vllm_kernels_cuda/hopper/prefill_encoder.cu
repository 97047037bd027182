// An encoder's attention: runs of one length, each of which sees all of itself.

#define CAUSAL 0

#include "attention.cuh"

constexpr int RUN_QUERIES = 128;  // To a tile.

struct Arguments {
  TensorMap qkv;  // Only the queries: [tokens, HEADS * DIM].
  TensorMap keys, values;  // [runs, length, HEADS * DIM]
  u32* counter;
  Half* out;
  int runs, length;

  INLINE int run_tiles() const { return (length + RUN_QUERIES - 1) / RUN_QUERIES; }
  INLINE int jobs() const { return runs * HEADS * run_tiles(); }
  INLINE void prefetch_maps() const { prefetch(qkv), prefetch(keys), prefetch(values); }
};

// A head's query tiles go side by side, since they share their keys. Each is placed at the end.
struct Source {
  int4 q_tile;  // (token, run, position, count)
  int head;

  INLINE Source(const Arguments& a, int job) : head(job / a.run_tiles() % HEADS) {
    int run = job / a.run_tiles() / HEADS, first = job % a.run_tiles() * RUN_QUERIES;
    int count = min(a.length - first, RUN_QUERIES);
    q_tile = {run * a.length + first, run, a.length - count, count};
  }
  INLINE int block(const Arguments&, int page) { return page; }
  template <int KEYS>
  INLINE void load(const Arguments& a, int kind, int page, int shift, u32 to, Barrier& full) {
    UNROLL for (int slice = 0; slice < SLICES; slice++)
      tma_load(to + slice * KEYS * ROW_BYTES, kind ? a.values : a.keys, q_tile.y,
               page * PAGE - shift, head * DIM + slice * 64, full, cache_policy(false));
  }
};

#include "prefill.cuh"
