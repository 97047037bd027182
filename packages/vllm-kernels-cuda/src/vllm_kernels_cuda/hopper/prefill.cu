// Attention for requests that bring several tokens, over whatever the cache already holds.

#include "attention.cuh"

struct Arguments {
  TensorMap qkv, cache;
  const float* scales;  // Of an 8-bit cache's keys and values.
  const int* table;
  const int4* runs;  // (token, row, position, count)
  const int* run_count;
  u32* counter;
  Half* out;
  int table_columns;

  INLINE int heads() const { return HEADS; }
  INLINE void prefetch_maps() const { prefetch(qkv), prefetch(cache); }
};

// A run's heads go side by side, since they share their keys.
struct Source {
  int4 run;
  int head;

  INLINE Source(const Arguments& a, int job) : run(a.runs[job / HEADS]), head(job % HEADS) {}
  INLINE int block(const Arguments& a, int page) {
    return a.table[u64(run.y) * a.table_columns + page];
  }
  template <int KEYS>
  INLINE void load(const Arguments& a, int kind, int block, int shift, u32 to, Barrier& full) {
    int plane = (block * KV_HEADS + head / GROUP) * 2 + kind;
    load_page<KEYS>(to, a.cache, plane, shift, full, cache_policy(false));
  }
};

#include "prefill.cuh"
