// The inner loop of `matmul.cu` for 4-bit weights, which are unpacked in registers.
//
// A row's step is four chunks of 32 inputs, as `vllm_kernels_triton.quantized.layout` has them: a
// thread's word of a chunk holds just the weights that the tensor cores want from it.

constexpr int SPAN = GROUP < 128 ? GROUP : 128;  // Inputs of a step that share a scale.
constexpr int BATCH = 2 / TILES;  // Chunks that are unpacked while the ones before are multiplied.

// A field, put in the last bits of this power of two, is added to it.
constexpr u32 POWER = IS_BF16 ? 0x43004300 : 0x64006400;

// Two weights: the lowest field of each half of `fields`.
INLINE u32 dequantize_pair(u32 fields, u32 scale, u32 offset) {
  u32 pair;
  asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(pair) : "r"(fields), "n"(POWER));
  asm("sub.rn." TYPE "x2 %0, %0, %1;" : "+r"(pair) : "r"(POWER + 0x00080008));
  // Being volatile keeps these after the wait for the matmul that last read their registers.
  if (OFFSETS)
    asm volatile("fma.rn." TYPE "x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scale), "r"(offset));
  else asm volatile("mul.rn." TYPE "x2 %0, %0, %1;" : "+r"(pair) : "r"(scale));
  return pair;
}

// A row's scales or offsets, span by span. The four lanes that share the row each fetch one span's,
// four spans ahead.
struct RowScales {
  const Half* row;
  u32 held, value;  // Each is one number, twice.
  Half later;

  INLINE void fetch(int span, int groups) {
    later = __ldg(row + min((span + int(threadIdx.x % 4)) / (GROUP / SPAN), groups - 1));
  }
  INLINE void refill(int span, int groups) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(later));
    held = pack(x, x);
    fetch(span + 4, groups);
  }
  INLINE void select(int done) { value = __shfl_sync(~0u, held, done % 4, 4); }
};

INLINE void mainloop(const Arguments& a, Work work, char* memory, int warp, Accumulator& d) {
  constexpr int KINDS = 1 + OFFSETS, SPANS = 128 / SPAN;
  int groups = (a.steps * 128 + GROUP - 1) / GROUP, first_span = work.first_step * SPANS;
  RowScales factors[2 * TILES * KINDS];  // By row, then scales and offsets.
  UNROLL for (int i = 0; i < 2 * TILES * KINDS; i++) {
    int row = weight_row(a, work, own_row(warp) + i / KINDS / 2 * 64 + i / KINDS % 2 * 8);
    factors[i].row = (i % KINDS ? a.offsets : (const Half*)a.scales) + u64(row) * groups;
    factors[i].fetch(first_span, groups);
  }
  // TMA swizzles rows of 64 bytes by twos.
  int lane = threadIdx.x % 32, last_stage = 0;
  u32 line = (warp / 4 * TILES * 64 + warp % 4 * 16 + lane % 16) * WEIGHT_BYTES;
  line += (lane / 16 ^ lane / 2 % 4) * 16;
  PipelineState pipe;
  NO_UNROLL for (int step = 0; step < work.steps; step++, pipe.advance(a.stages)) {
    u32 stage = smem_addr(memory) + pipe.stage * STAGE_BYTES, words[TILES][2][4];
    u64 right = smem_desc(stage + TOKENS_AT);
    full[pipe.stage].wait(pipe.parity);
    UNROLL for (int t = 0; t < TILES; t++)
      UNROLL for (int i = 0; i < 2; i++)
        ldmatrix(words[t][i], stage + t * 64 * WEIGHT_BYTES + (line ^ 32 * i));
    UNROLL for (int first = 0; first < 4; first += BATCH) {
      u32 left[2 * BATCH][TILES][4];
      UNROLL for (int chunk = first; chunk < first + BATCH; chunk++) {
        if (chunk * 32 % SPAN == 0) {
          int done = step * SPANS + chunk * 32 / SPAN;
          if (chunk == 0 && done % 4 == 0)
            UNROLL for (RowScales& each : factors) each.refill(first_span + done, groups);
          UNROLL for (RowScales& each : factors) each.select(done);
        }
        UNROLL for (int t = 0; t < TILES; t++)
          UNROLL for (int i = 0; i < 8; i++) {
            RowScales* own = factors + (2 * t + i % 2) * KINDS;
            u32 fields = words[t][chunk / 2][chunk % 2 * 2 + i % 2] >> i / 2 * 4;
            left[2 * (chunk - first) + i / 4][t][i % 4] =
                dequantize_pair(fields, own[0].value, own[KINDS - 1].value);
          }
      }
      wgmma_fence();
      UNROLL for (int i = 0; i < 2 * BATCH; i++)
        UNROLL for (int t = 0, k = 2 * first + i; t < TILES; t++)
          wgmma(d[t], left[i][t], right + k / 4 * (SLICE_BYTES / 16) + k % 4 * 2, step || k);
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0) release(a, work, step, last_stage);
    }
    last_stage = pipe.stage;
  }
}
