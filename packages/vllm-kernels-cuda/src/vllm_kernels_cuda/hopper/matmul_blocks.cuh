// The inner loop of `matmul.cu` for FP8 weights with a scale for each block of 128 by 128.
//
// The tensor cores sum up one step of SPAN tokens, and the result is scaled as it is added.

constexpr int SPAN = TOKENS > 128 ? TOKENS / 2 : TOKENS;

INLINE void mainloop(const Arguments& a, Work work, char* memory, int warp, Accumulator& d) {
  // A warp's rows of a tile share their scales. Its lanes each hold a step's, 32 steps ahead.
  int lane = threadIdx.x % 32;
  float held[TILES], later[TILES], part[SPAN / 2];
  auto fetch = [&](int step) {
    UNROLL for (int t = 0; t < TILES; t++) {
      int block = weight_row(a, work, own_row(warp) / 16 * 16 + t * 64) / GROUP;
      int column = min(work.first_step + step + lane, a.steps - 1);
      later[t] = __ldg((const float*)a.scales + block * a.steps + column);
    }
  };
  fetch(0);
  UNROLL for (int t = 0; t < TILES; t++)
    UNROLL for (float& x : d[t]) x = 0;
  PipelineState pipe;
  NO_UNROLL for (int step = 0; step < work.steps; step++, pipe.advance(a.stages)) {
    if (step % 32 == 0) {
      UNROLL for (int t = 0; t < TILES; t++) held[t] = later[t];
      fetch(step + 32);
    }
    u32 stage = smem_addr(memory) + pipe.stage * STAGE_BYTES;
    u64 left = smem_desc(stage + warp / 4 * TILES * 64 * ROW_BYTES);
    u64 right = smem_desc(stage + TOKENS_AT);
    auto token_scales = (const float2*)(memory + token_scales_at(a, pipe.stage)) + lane % 4;
    full[pipe.stage].wait(pipe.parity);
    UNROLL for (int t = 0; t < TILES; t++)
      UNROLL for (int first = 0; first < TOKENS; first += SPAN) {
        wgmma_fence();
        UNROLL for (int k = 0; k < 4; k++)
          wgmma_fp8(part, left + t * 4 * ROW_BYTES + 2 * k, right + first * 8 + 2 * k, k);
        wgmma_commit();
        float scale = __shfl_sync(~0u, held[t], step % 32);
        wgmma_wait<0>();
        fence_operands(part);
        UNROLL for (int i = 0; i < SPAN / 2; i++) {
          float2 pair = token_scales[first / 2 + i / 4 * 4];
          d[t][first / 2 + i] += part[i] * (scale * (i % 2 ? pair.y : pair.x));
        }
        fence_operands(d[t]);
      }
    __syncwarp();
    release(a, work, step + 1, pipe.stage);
  }
}
