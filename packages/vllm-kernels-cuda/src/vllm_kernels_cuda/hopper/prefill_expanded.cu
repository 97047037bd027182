// MLA on prompts, over keys and values that were expanded from the cache for some of the heads.

#include "attention.cuh"

struct Arguments {
  TensorMap qkv;
  TensorMap keys, values;  // [page, PAGE, heads * DIM]
  TensorMap key_ends;  // [page, PAGE, 64], which all heads share.
  const int4* runs;  // (token, first page, position, count)
  const int* run_count;
  u32* counter;
  Half* out;
  int first_head, head_count;

  INLINE int heads() const { return head_count; }
  INLINE void prefetch_maps() const {
    prefetch(qkv), prefetch(keys), prefetch(values), prefetch(key_ends);
  }
};

// A head's runs go side by side, since they share their keys.
struct Source {
  int4 run;
  int head;

  INLINE Source(const Arguments& a, int job)
      : run(a.runs[job % *a.run_count]), head(a.first_head + job / *a.run_count) {}
  INLINE int block(const Arguments&, int page) { return run.y + page; }
  template <int KEYS>
  INLINE void load(const Arguments& a, int kind, int block, int shift, u32 to, Barrier& full) {
    u64 policy = cache_policy(false);
    UNROLL for (int slice = 0; slice < SLICES; slice++)
      load_box(to + slice * KEYS * ROW_BYTES, kind ? a.values : a.keys, block, -shift,
               (head - a.first_head) * DIM + slice * 64, full, policy);
    if (!kind) load_box(to + SLICES * KEYS * ROW_BYTES, a.key_ends, block, -shift, 0, full, policy);
  }
};

#include "prefill.cuh"
