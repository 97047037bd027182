// What decode and prefill share. A warpgroup holds 64 queries, and each thread parts of two.
//
// The cache's tensor map is [block and KV head and key or value, PAGE, DIM]. A page's unwritten
// slots may hold NaN, so a page with only n keys is read from row n - PAGE: TMA fills
// the start of the tile with zeros, and the keys end up at its end.
//
// If INVARIANT, a query's bits don't depend on which kernel has it, or on where the keys stop. Both
// kernels then take its pages one by one, in order, and a key keeps its place in the tile: the map
// has a plane that starts at each row, so a read can begin n rows before the end of one.
//
// If CACHED is defined, the cache holds that 8-bit type, and the matmuls are in float16, to which
// one instruction upcasts two such values. A key or a value then arrives as one row of a tile.

#ifdef CACHED
#define OPERAND "f16"
#endif

#ifndef KEY_DIM  // Of a query and a key, where DIM is of a value.
#define KEY_DIM DIM
#endif

#ifndef WINDOW  // The keys that a query sees, or 0 for all. If CHUNKED, it doesn't slide.
#define WINDOW 0
#define CHUNKED 0
#endif

#ifndef CAUSAL
#define CAUSAL 1
#endif

#ifndef INVARIANT
#define INVARIANT 0
#endif

#include "ptx.cuh"

constexpr int PAGE = 64, SLICES = DIM / 64;
constexpr int QKV_WIDTH = (HEADS + 2 * KV_HEADS) * DIM, GROUP = HEADS / KV_HEADS;
constexpr float LOG2_E = 1.44269504f;
constexpr float INITIAL_MAX = -1e30f;  // Finite, so that a row which has seen no key stays clean.

INLINE float minus_infinity() { return __int_as_float(0xFF800000); }

// The earliest key that a query sees. Pages before that key's may have other owners by now.
INLINE int first_visible(int position) {
  if (!WINDOW) return 0;
  return CHUNKED ? position - position % max(WINDOW, 1) : max(position + 1 - WINDOW, 0);
}

// The rows of zeros in the tile of `page`, when keys stop at `end`.
INLINE int page_shift(int page, int end) { return min(max((page + 1) * PAGE - end, 0), PAGE); }

#ifdef CACHED
constexpr int LOADED_SLICES = 1;

// Four cached values as two pairs.
INLINE uint2 upcast(u32 bytes) {
  uint2 pairs;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2;"
      "cvt.rn.f16x2." CACHED "x2 %0, a; cvt.rn.f16x2." CACHED "x2 %1, b; }"
      : "=r"(pairs.x), "=r"(pairs.y) : "r"(bytes));
  return pairs;
}

// A pair of a query's features takes on the keys' scale, and the matmuls' type.
INLINE u32 as_operand(u32 pair, float scale) {
  float2 x = unpack(pair);
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x.y * scale), "f"(x.x * scale));
  return pair;
}
#else
constexpr int LOADED_SLICES = SLICES;
#endif

// Into a tile of KEYS rows, stored as slices of 128 bytes from each.
template <int KEYS>
INLINE void load_page(
    u32 to, const TensorMap& cache, int plane, int shift, Barrier& full, u64 policy) {
  int row = INVARIANT ? shift : -shift;
  if (INVARIANT) plane = plane * PAGE - shift;
  UNROLL for (int slice = 0; slice < LOADED_SLICES; slice++)
    tma_load(to + slice * KEYS * ROW_BYTES, cache, plane, row, slice * 64, full, policy);
}

INLINE float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// An online softmax over tiles of KEYS keys, in base 2.
template <int KEYS, int COLUMNS = DIM>
struct Softmax {
  float out[COLUMNS / 2], scores[KEYS / 2];
  float row_max[2], total[2], rescale[2];  // `total` is this thread's.
  u32 weights[KEYS / 16][4];

  INLINE void reset() {
    UNROLL for (float& x : out) x = 0;
    row_max[0] = row_max[1] = INITIAL_MAX, total[0] = total[1] = 0;
  }

  // Straight after `reset`. A sink is a score whose value is zero.
  INLINE void add_sink(int row, float sink) {
    row_max[row] = __fmul_rn(sink, LOG2_E), total[row] = 0.25f;
  }

  // Starts `scores = queries keys^T`. The queries' tile has QUERY_ROWS rows.
  template <int QUERY_ROWS>
  INLINE void issue_qk(u32 queries, u32 keys) {
    u64 left = smem_desc(queries), right = smem_desc(keys);
    wgmma_fence();
    UNROLL for (int k = 0; k < KEY_DIM / 16; k++)
      wgmma(scores, left + k / 4 * QUERY_ROWS * 8 + k % 4 * 2,
            right + k / 4 * KEYS * 8 + k % 4 * 2, k);
    wgmma_commit();
  }

  // Hides the keys that a row doesn't see, and the zeros of pages that stop short of `end`.
  INLINE void mask(int first_page, int end, int position0, int position1) {
    UNROLL for (int page = 0; page < KEYS / PAGE; page++) {
      int own = threadIdx.x % 4 * 2, shift = INVARIANT ? 0 : page_shift(first_page + page, end);
      int base = (first_page + page) * PAGE - shift + own;
      UNROLL for (int i = 0; i < PAGE / 2; i++) {
        int column = i / 4 * 8 + i % 2, position = i / 2 % 2 ? position1 : position0;
        int first = WINDOW ? max(first_visible(position) - base, shift - own) : shift - own;
        if (column < first || column > position - base)
          scores[page * PAGE / 2 + i] = minus_infinity();
      }
    }
  }

  // From scores to weights, in place, for the first ROWS of this thread's two. `out` is untouched.
  template <int ROWS = 2>
  INLINE void exponentiate() {
    UNROLL for (int row = 0; row < ROWS; row++) {
      float top = scores[2 * row], sum = 0;
      UNROLL for (int i = 1; i < KEYS / 4; i++)
        top = fmaxf(top, scores[i / 2 * 4 + 2 * row + i % 2]);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(row_max[row], fmaxf(top, __shfl_xor_sync(~0u, top, 2)) * SCALE);
      rescale[row] = exp2f(row_max[row] - top), row_max[row] = top;
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        sum += score = exp2f(score * SCALE - top);
      }
      total[row] = total[row] * rescale[row] + sum;
    }
  }

  // Once the last matmul of values is done: rescales `out`, and packs the weights for the next.
  template <int ROWS = 2>
  INLINE void rescale_and_pack() {
    UNROLL for (int i = 0; i < COLUMNS / 2; i++)
      if (i / 2 % 2 < ROWS) out[i] *= rescale[i / 2 % 2];
    UNROLL for (int i = 0; i < KEYS / 4; i++)
      weights[i / 4][i % 4] = i % 2 < ROWS ? pack_operand(scores[2 * i], scores[2 * i + 1]) : 0;
    fence_operands(out);
    UNROLL for (int i = 0; i < KEYS / 4; i++) asm volatile("" : "+r"(weights[i / 4][i % 4]));
  }

  // Starts `out += weights values`.
  INLINE void issue_pv(u32 values) {
    u64 right = smem_desc(values, KEYS * ROW_BYTES);
    wgmma_fence();
    UNROLL for (int k = 0; k < KEYS / 16; k++)
      wgmma_trans_b(out, weights[k], right + k * ROW_BYTES, 1);
    wgmma_commit();
  }
};
