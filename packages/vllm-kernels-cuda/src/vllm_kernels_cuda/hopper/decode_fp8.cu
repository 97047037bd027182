// Decode attention on an 8-bit cache, which is upcast in registers.
//
// Each warp takes 16 keys of every page, for all the queries, with a softmax of its own. These four
// partial results and the new token are merged at the end of a split.

constexpr int PITCH = DIM + 4;  // For one query: weighted values, row max and row sum.
constexpr int PAGES_AT = (4 * HEADS / KV_HEADS * PITCH * 4 + 1023) / 1024 * 1024;

#include "decode.cuh"

constexpr int CHUNKS = DIM / 16, QUERY_PITCH = DIM + 16;

// All in float16. The new key and value are as the cache has them.
__shared__ __align__(16) Half token[GROUP + 2][QUERY_PITCH];

// `d[16, 8] += a[16, 16] b[16, 8]` in one warp, where `d` is laid out as a warpgroup's result is.
INLINE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE u32 to_fp8(u32 first, u32 second, float scale) {
  float2 x = unpack(first), y = unpack(second);
  u32 bytes;
  asm("{ .reg .b16 a, b; cvt.rn.satfinite." CACHED "x2.f32 a, %2, %1;"
      "cvt.rn.satfinite." CACHED "x2.f32 b, %4, %3; mov.b32 %0, {a, b}; }"
      : "=r"(bytes) : "f"(x.x / scale), "f"(x.y / scale), "f"(y.x / scale), "f"(y.y / scale));
  return bytes;
}

INLINE float4 token_part(int row, int quarter) {
  uint2 pairs = ((const uint2*)token[row])[quarter];
  float4 x;
  asm("{ .reg .b16 a, b, c, d; mov.b32 {a, b}, %4; mov.b32 {c, d}, %5; cvt.f32.f16 %0, a;"
      "cvt.f32.f16 %1, b; cvt.f32.f16 %2, c; cvt.f32.f16 %3, d; }"
      : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "r"(pairs.x), "r"(pairs.y));
  return x;
}

INLINE void prepare(const Arguments& a, const Split& p, float2 scales) {
  int slot = STORES ? a.slots[p.token] : 0;
  read_token(a, p, [&](int row, int part, uint4 x) {
    float scale = row > GROUP ? scales.y : scales.x;
    if (row < GROUP) {
      x = {as_operand(x.x, scale), as_operand(x.y, scale), as_operand(x.z, scale),
           as_operand(x.w, scale)};
    } else {
      uint2 bytes = {to_fp8(x.x, x.y, scale), to_fp8(x.z, x.w, scale)};
      store_own(a, p, slot, row - GROUP, part, bytes);
      uint2 low = upcast(bytes.x), high = upcast(bytes.y);
      x = {low.x, low.y, high.x, high.y};
    }
    ((uint4*)token[row])[part] = x;
  });
  bar_sync(1, 128);
}

// One warp's part. Of each chunk of 16 features, lane i has the four from 4 * (i % 4) on: in its
// queries, its keys and its results alike.
struct WarpSoftmax : Softmax<16> {
  u32 queries[CHUNKS][4];

  INLINE void start() {
    reset();
    UNROLL for (int row = 0; row < 2; row++) {
      int q_row = threadIdx.x % 32 / 4 + 8 * row;
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        uint2 pairs = {};
        if (row < ROWS && q_row < GROUP)
          pairs = ((const uint2*)token[q_row])[4 * chunk + threadIdx.x % 4];
        queries[chunk][row] = pairs.x, queries[chunk][2 + row] = pairs.y;
      }
    }
  }

  // The first `shift` rows of the page's tiles hold no keys that the token sees.
  INLINE void fold(u32 tiles, int shift) {
    int lane = threadIdx.x % 32, first_key = threadIdx.x / 32 * 16;
    u32 line = (first_key + lane % 16) * ROW_BYTES + (lane / 16 ^ lane % 8) * 16, words[4];
    float sums[2][8] = {};  // Two, for shorter chains of matmuls.
    UNROLL for (int pair = 0; pair < CHUNKS / 2; pair++) {
      ldmatrix(words, tiles + (line ^ 32 * pair));
      UNROLL for (int i = 0; i < 4; i++) {
        uint2 key = upcast(words[i]);
        mma(sums[i / 2] + i % 2 * 4, queries[2 * pair + i / 2], key.x, key.y);
      }
    }
    UNROLL for (int i = 0; i < 8; i++) {
      bool present = first_key + i / 4 * 8 + lane % 4 * 2 + i % 2 >= shift;
      scores[i] = present ? sums[0][i] + sums[1][i] : minus_infinity();
    }
    exponentiate<ROWS>();
    rescale_and_pack<ROWS>();
    UNROLL for (int pair = 0; pair < CHUNKS / 2; pair++) {
      ldmatrix<true>(words, tiles + TILE_BYTES + (line ^ 32 * pair));
      UNROLL for (int i = 0; i < 2; i++) {
        // A word has two features of two keys. One matmul takes the even ones, and one the odd.
        uint2 early = upcast(__byte_perm(words[2 * i], 0, 0x3120));
        uint2 late = upcast(__byte_perm(words[2 * i + 1], 0, 0x3120));
        float* chunk = out + 8 * (2 * pair + i);
        mma(chunk, weights[0], early.x, late.x);
        mma(chunk + 4, weights[0], early.y, late.y);
      }
    }
  }

  INLINE void post(float* partials) {
    UNROLL for (int row = 0; row < ROWS; row++) {
      int q_row = threadIdx.x % 32 / 4 + 8 * row;
      float sum = row_sum(total[row]);
      float* own = partials + (threadIdx.x / 32 * GROUP + q_row) * PITCH;
      if (q_row >= GROUP) continue;
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        float* x = out + 8 * chunk + 2 * row;
        ((float4*)own)[4 * chunk + threadIdx.x % 4] = {x[0], x[4], x[1], x[5]};
      }
      own[DIM] = row_max[row], own[DIM + 1] = sum;
    }
    bar_sync(1, 128);
  }
};

// A thread takes four features of a query's result.
INLINE void epilogue(const Arguments& a, const Split& p, const float* partials, float value_scale) {
  constexpr int QUARTERS = DIM / 4;
  int quarter = threadIdx.x % QUARTERS;
  UNROLL for (int first = 0; first < GROUP; first += 128 / QUARTERS) {
    int wanted = first + threadIdx.x / QUARTERS, q_row = min(wanted, GROUP - 1);
    float4 query = token_part(q_row, quarter), key = token_part(GROUP, quarter);
    float score = query.x * key.x + query.y * key.y + query.z * key.z + query.w * key.w;
    UNROLL for (int i = 1; i < QUARTERS; i *= 2) score += __shfl_xor_sync(~0u, score, i);
    score = p.last == p.pages ? score * SCALE : minus_infinity();

    const float* own = partials + q_row * PITCH;
    bool has_sink = SINKS && p.last == p.pages;
    float sink = has_sink ? a.sinks[p.head * GROUP + q_row] * LOG2_E : minus_infinity();
    float row_max = SINKS ? fmaxf(score, sink) : score;
    UNROLL for (int warp = 0; warp < 4; warp++)
      row_max = fmaxf(row_max, own[warp * GROUP * PITCH + DIM]);
    float total = exp2f(score - row_max);
    float4 sum = token_part(GROUP + 1, quarter);
    sum = {sum.x * total, sum.y * total, sum.z * total, sum.w * total};
    if (SINKS) total += exp2f(sink - row_max);
    UNROLL for (int warp = 0; warp < 4; warp++, own += GROUP * PITCH) {
      float weight = exp2f(own[DIM] - row_max);
      float4 x = ((const float4*)own)[quarter];
      sum = {sum.x + x.x * weight, sum.y + x.y * weight, sum.z + x.z * weight, sum.w + x.w * weight};
      total += own[DIM + 1] * weight;
    }
    float scale = value_scale / total;
    sum = {sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale};
    if (wanted >= GROUP) continue;
    if (p.last - p.first == p.pages) {
      ((uint2*)result(a, p, q_row))[quarter] = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
    } else {
      float* part = partial(a, blockIdx.x, p.first == 0, q_row);
      ((float4*)part)[quarter] = sum, part[DIM] = row_max + log2f(total);
    }
  }
  merge_if_last(a, p);
}

INLINE void attend(const Arguments& a, char* memory) {
  for (int i = threadIdx.x; i < gridDim.x; i += 128) starts[i] = a.bounds[i].x;
  float2 scales = {a.scales[0], a.scales[1]};
  WarpSoftmax s;
  PipelineState pipe;
  Split p(a);
  bool more = p.read(a);
  if (more) prefetch_constants(a, p);
  pdl_wait();
  for (; more; p.advance(), more = p.read(a)) {
    prepare(a, p, scales);
    s.start();
    int count = __shfl_sync(~0u, p.last - p.first, 0);
    NO_UNROLL for (int i = 0; i < count; i++, pipe.advance(STAGES)) {
      full[pipe.stage].wait(pipe.parity);
      int page = p.skipped + p.first + i;
      int behind = WINDOW ? max(first_visible(p.position) - page * PAGE, 0) : 0;
      s.fold(smem_addr(memory) + PAGES_AT + pipe.stage * STAGE_BYTES,
             page_shift(page, p.position) + behind);
      __syncwarp();
      if (threadIdx.x % 32 == 0) empty[pipe.stage].arrive();
    }
    s.post((float*)memory);
    epilogue(a, p, (const float*)memory, scales.y);
  }
}
