// A persistent grouped GEMM, for linear layers and experts on many tokens. It is compute-bound.
//
// Each block stays on its SM, and takes tiles of 128 tokens by 256 weight rows. The two blocks of a
// cluster take neighbouring tiles, and share the loading of their weights. A result is summed in
// one order by one thread, so a token's bits don't depend on the rest of the batch.
//
// Tokens lie expert by expert, each expert's from a multiple of 16. A linear layer has one expert.
// With BITS 8, weights and tokens are FP8. With a GROUP too, the weights have a scale for each
// block of 128 by 128, and a token has one for each 128 inputs.

#include "ptx.cuh"
#include "activation.cuh"

struct Arguments {
  TensorMap weights, x, out;
  const char* x_data;
  const int* sources;  // If GATHERS, the row of `x` that each token is.
  const int* counts;  // Each expert's tokens. If null, there are `tokens`.
  const Half* bias;  // [rows], or if BIAS is 2, [experts, rows].
  const float* scales;  // [rows], or [experts, blocks of rows, steps].
  const float* token_scales;  // [tokens], or [steps, scale_pitch].
  char* quantized;  // If QUANTIZES, the result in FP8, and its scales: [groups, quantized_pitch].
  float* quantized_scales;
  int tokens, experts, outputs, steps, scale_pitch, quantized_pitch;
};

constexpr int TOKENS = 128, HALF_ROWS = 128, STAGES = 4, WARPS = 8;
constexpr int COLUMNS = GATED ? HALF_ROWS : 2 * HALF_ROWS;  // Of the output.
constexpr int BAND = 16;  // Tiles of tokens that stay in the L2 cache while the weights go by.
constexpr int X_BYTES = TOKENS * ROW_BYTES, HALF_BYTES = HALF_ROWS * ROW_BYTES;
constexpr int BOX_BYTES = 16 * ROW_BYTES;  // 64 columns of a warp's results.
constexpr bool THREADS_COPY = GATHERS || GROUP;  // What TMA can't bring.

struct Shared {
  struct { char x[X_BYTES], weights[2][HALF_BYTES]; } stages[STAGES];
  char results[WARPS][2][BOX_BYTES];
  struct { float tokens[TOKENS], weights[2]; } scales[STAGES];
  Barrier full[STAGES], empty[STAGES];
};

extern __shared__ __align__(1024) Shared shared[];

struct Tile {
  int expert, token, end, column;  // The expert's tokens stop at `end`.
  bool multicast, spare;  // A spare tile only keeps the block in step with its partner.

  INLINE int first_row(const Arguments& a, int half) {  // Among its expert's weights.
    return column + half * (GATED ? a.outputs : HALF_ROWS);
  }
};

// Goes through this block's tiles.
struct Tiles {
  int pair = blockIdx.x / 2, expert = 0, first_tile = 0, first_token = 0;

  INLINE bool find(const Arguments& a, int number, Tile& tile) {
    int across = (a.outputs + COLUMNS - 1) / COLUMNS;
    NO_UNROLL for (; expert < a.experts; expert++) {
      int count = __shfl_sync(~0u, a.counts ? a.counts[expert] : a.tokens, 0);
      int down = (count + TOKENS - 1) / TOKENS, own = number - first_tile;
      if (own < down * across) {
        int top = own / (BAND * across) * BAND, rest = own - top * across;
        int height = min(BAND, down - top);
        tile.expert = expert, tile.token = first_token + (top + rest % height) * TOKENS;
        tile.end = first_token + count, tile.column = rest / height * COLUMNS;
        return true;
      }
      first_tile += down * across, first_token += (count + 15) / 16 * 16;
    }
    return false;
  }
  INLINE bool next(const Arguments& a, Tile& tile) {
    if (!find(a, 2 * pair, tile)) return false;
    Tile second = tile;
    bool both = find(a, 2 * pair + 1, second);
    bool multicast = second.expert == tile.expert && second.column == tile.column;
    if (blockIdx.x % 2) tile = second;
    tile.multicast = multicast, tile.spare = blockIdx.x % 2 && !both;
    pair += gridDim.x / 2;
    return true;
  }
};

INLINE int source_row(const Arguments& a, Tile tile, int token) {
  token = min(tile.token + token, tile.end - 1);
  return GATHERS ? a.sources[token] : token;
}

INLINE void produce(const Arguments& a, int thread, bool first_warp) {
  u64 policy = cache_policy(false);
  int rows = a.outputs * (1 + GATED), blocks = (rows + HALF_ROWS - 1) / HALF_ROWS;
  PipelineState pipe;
  Tile tile;
  for (Tiles tiles; tiles.next(a, tile);) {
    // Eight threads copy a token's line. These count in units of 16 bytes.
    u32 lines[GATHERS ? 8 : 1];
    if (GATHERS)
      UNROLL for (int i = 0; i < 8; i++)
        lines[i] = source_row(a, tile, thread / 8 + 16 * i) * a.steps * 8 + thread % 8;
    int token = GROUP ? source_row(a, tile, thread) : 0;
    int block = tile.expert * blocks + min(tile.first_row(a, thread % 2) / HALF_ROWS, blocks - 1);
    NO_UNROLL for (int step = 0; step < a.steps; step++, pipe.advance(STAGES)) {
      auto& stage = shared->stages[pipe.stage];
      Barrier& full = shared->full[pipe.stage];
      shared->empty[pipe.stage].wait(pipe.parity ^ 1);
      if (first_warp && elect_one()) {
        full.expect_tx(2 * HALF_BYTES + (GATHERS ? 0 : X_BYTES));
        UNROLL for (int half = 0; half < 2; half++) {
          u32 to = smem_addr(stage.weights[half]);
          int row = tile.expert * rows + tile.first_row(a, half);
          if (!tile.multicast) tma_load(to, a.weights, row, step * 64, full, policy);
          else if (half == blockIdx.x % 2) tma_multicast<2>(to, a.weights, row, step * 64, full);
        }
        if (!GATHERS) tma_load(smem_addr(stage.x), a.x, tile.token, step * 64, full, policy);
      }
      if (GATHERS) {
        u32 to = smem_addr(stage.x) + thread / 8 * ROW_BYTES + (thread ^ thread / 8) % 8 * 16;
        UNROLL for (int i = 0; i < 8; i++)
          cp_async<16>(to + i * 16 * ROW_BYTES, (const uint4*)a.x_data + (lines[i] + step * 8));
      }
      if (GROUP) {
        auto& scales = shared->scales[pipe.stage];
        cp_async<4>(smem_addr(scales.tokens + thread),
                    a.token_scales + (step * a.scale_pitch + token));
        if (thread < 2)
          cp_async<4>(smem_addr(scales.weights + thread), a.scales + block * a.steps + step);
      }
      if (THREADS_COPY) full.arrive_after_cp_async();
      __syncwarp();
    }
  }
}

using Accumulator = float[HALF_ROWS];  // A thread's part of 64 tokens by both halves of the rows.

INLINE void release(int stage) {
  if (threadIdx.x % 32 < 2) shared->empty[stage].arrive_remote(threadIdx.x % 32);
}

#if GROUP
// The tensor cores sum up one step, and the result is scaled as it is added. The two warpgroups
// fall into turns, one multiplying while the other adds.
INLINE void mainloop(const Arguments& a, Tile, int warp, PipelineState& pipe, Accumulator& d) {
  float part[HALF_ROWS / 2];
  UNROLL for (float& x : d) x = 0;
  NO_UNROLL for (int step = 0; step < a.steps; step++, pipe.advance(STAGES)) {
    auto& stage = shared->stages[pipe.stage];
    auto& scales = shared->scales[pipe.stage];
    u64 left = smem_desc(smem_addr(stage.x) + warp / 4 * 64 * ROW_BYTES);
    shared->full[pipe.stage].wait(pipe.parity);
    UNROLL for (int half = 0; half < 2; half++) {
      u64 right = smem_desc(smem_addr(stage.weights[half]));
      wgmma_fence();
      UNROLL for (int k = 0; k < 4; k++) wgmma_fp8(part, left + 2 * k, right + 2 * k, k);
      wgmma_commit();
      const float* own = scales.tokens + warp * 16 + threadIdx.x % 32 / 4;
      float factors[] = {own[0] * scales.weights[half], own[8] * scales.weights[half]};
      fence_operands(factors);
      wgmma_wait<0>();
      fence_operands(part);
      if (half) release(pipe.stage);
      UNROLL for (int i = 0; i < HALF_ROWS / 2; i++)
        d[half * HALF_ROWS / 2 + i] += part[i] * factors[i / 2 % 2];
      fence_operands(d);
    }
  }
}
#else
// The second warpgroup ends a tile two steps late, so each multiplies while the other stores.
INLINE void mainloop(const Arguments& a, Tile tile, int warp, PipelineState& pipe, Accumulator& d) {
  float2 row_scales[HALF_ROWS / 4];
  float token_scales[2];
  if (BITS == 8) {
    int rows = a.outputs * (1 + GATED), lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < HALF_ROWS / 4; i++) {
      int row = min(tile.first_row(a, i / 16) + i % 16 * 8 + lane % 4 * 2, rows - 2);
      row_scales[i] = *(const float2*)(a.scales + (tile.expert * rows + row));
    }
    UNROLL for (int i = 0; i < 2; i++)
      token_scales[i] = a.token_scales[source_row(a, tile, warp * 16 + lane / 4 + 8 * i)];
  }
  int last_stage = 0;
  NO_UNROLL for (int step = 0; step < a.steps; step++, pipe.advance(STAGES)) {
    auto& stage = shared->stages[pipe.stage];
    u64 left = smem_desc(smem_addr(stage.x) + warp / 4 * 64 * ROW_BYTES);
    u64 right = smem_desc(smem_addr(stage.weights));
    if (a.steps > STAGES && warp >= 4 && step == a.steps - 2) bar_sync(1, 256);
    shared->full[pipe.stage].wait(pipe.parity);
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; k++)
      if (BITS == 8) wgmma_fp8(d, left + 2 * k, right + 2 * k, step || k);
      else wgmma(d, left + 2 * k, right + 2 * k, step || k);
    wgmma_commit();
    wgmma_wait<1>();
    if (step) release(last_stage);
    last_stage = pipe.stage;
  }
  if (a.steps > STAGES && warp < 4) bar_arrive(1, 256);
  wgmma_wait<0>();
  fence_operands(d);
  release(last_stage);
  if (BITS == 8)
    UNROLL for (int i = 0; i < HALF_ROWS; i++)
      d[i] *= (i % 2 ? row_scales[i / 4].y : row_scales[i / 4].x) * token_scales[i / 2 % 2];
}
#endif

INLINE void add_bias(const Arguments& a, Tile tile, Accumulator& d) {
  const Half* own = a.bias + (BIAS == 2 ? tile.expert * a.outputs * (1 + GATED) : 0);
  UNROLL for (int i = 0; i < HALF_ROWS / 4; i++) {
    int row = tile.first_row(a, i / 16) + i % 16 * 8 + threadIdx.x % 4 * 2;
    float2 bias = unpack(*(const u32*)(own + min(row, a.outputs * (1 + GATED) - 2)));
    d[4 * i] += bias.x, d[4 * i + 1] += bias.y, d[4 * i + 2] += bias.x, d[4 * i + 3] += bias.y;
  }
}

// Where 8 of a box's results lie.
INLINE int swizzled(int row, int part) { return row * ROW_BYTES + (part ^ row % 8) * 16; }

// The 128 columns in a warp's two boxes are one group of the next layer's inputs.
INLINE void quantize_results(const Arguments& a, Tile tile, int warp) {
  int lane = threadIdx.x % 32;
  UNROLL for (int first = 0; first < 16; first += 4) {
    int row = first + lane / 8, token = tile.token + warp * 16 + row;
    float2 x[8];
    UNROLL for (int i = 0; i < 2; i++) {
      uint4 raw = *(uint4*)(shared->results[warp][lane % 8 / 4] + swizzled(row, lane % 4 * 2 + i));
      x[4 * i] = unpack(raw.x), x[4 * i + 1] = unpack(raw.y);
      x[4 * i + 2] = unpack(raw.z), x[4 * i + 3] = unpack(raw.w);
    }
    float amax = 1e-20f;
    UNROLL for (float2 pair : x) amax = fmaxf(amax, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    UNROLL for (int i = 1; i < 8; i *= 2) amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, i));
    float scale = amax / 448, inverse = 1 / scale;
    u32 words[4];
    UNROLL for (int i = 0; i < 4; i++)
      asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1;"
          "cvt.rn.satfinite.e4m3x2.f32 b, %4, %3; mov.b32 %0, {a, b}; }"
          : "=r"(words[i])
          : "f"(x[2 * i].x * inverse), "f"(x[2 * i].y * inverse),
            "f"(x[2 * i + 1].x * inverse), "f"(x[2 * i + 1].y * inverse));
    if (token >= tile.end) continue;
    uint4* line = (uint4*)(a.quantized + u64(token) * a.outputs + tile.column);
    line[lane % 8] = {words[0], words[1], words[2], words[3]};
    if (lane % 8 == 0)
      a.quantized_scales[tile.column / COLUMNS * a.quantized_pitch + token] = scale;
  }
}

// Through shared memory, from which TMA writes while the next tile is multiplied.
INLINE void store(const Arguments& a, Tile tile, int warp, Accumulator& d) {
  int lane = threadIdx.x % 32;
  auto result = [&](int i) {
    return activate(d[i], ACTIVATION) *
           (GATED ? multiplier(d[(i + HALF_ROWS / 2) % HALF_ROWS], ACTIVATION) : 1);
  };
  UNROLL for (int box = 0; box < COLUMNS / 64; box++) {
    u32 buffer = smem_addr(shared->results[warp][box % 2]), pairs[4][4];
    UNROLL for (int i = 0; i < 16; i++)
      pairs[i / 4][i % 4] = pack(result(32 * box + 2 * i), result(32 * box + 2 * i + 1));
    if (lane == 0) tma_store_wait<1>();
    __syncwarp();
    UNROLL for (int i = 0; i < 4; i++)
      stmatrix(buffer + swizzled(lane % 16, 2 * i + lane / 16), pairs[i]);
    fence_proxy_async_shared();
    __syncwarp();
    if (STORES && lane == 0)
      tma_store(a.out, tile.token + warp * 16, tile.column + box * 64, buffer);
  }
  if (QUANTIZES) quantize_results(a, tile, warp);
}

INLINE void consume(const Arguments& a, int warp) {
  PipelineState pipe;
  Tile tile;
  for (Tiles tiles; tiles.next(a, tile);) {
    Accumulator d;
    mainloop(a, tile, warp, pipe, d);
    if (tile.spare || tile.token + warp * 16 >= tile.end) continue;
    if (BIAS) add_bias(a, tile, d);
    store(a, tile, warp, d);
  }
  if (threadIdx.x % 32 == 0) tma_store_wait<0>();
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(WARPS * 32 + 128, 1) __cluster_dims__(2, 1, 1)
gemm(const __grid_constant__ Arguments a) {
  if (threadIdx.x == 0) prefetch(a.weights), prefetch(a.x), prefetch(a.out);
  if (threadIdx.x < STAGES) {
    shared->full[threadIdx.x].init(1 + 128 * THREADS_COPY);
    shared->empty[threadIdx.x].init(2 * WARPS);
  }
  fence_barrier_init();
  __syncthreads();
  cluster_arrive(), cluster_wait();
  pdl_launch_dependents();
  pdl_wait();
  int warp = warp_index();
  if (warp >= WARPS) {
    setmaxnreg_dec<40>();
    if (THREADS_COPY || warp == WARPS) produce(a, threadIdx.x % 128, warp == WARPS);
    cluster_arrive(), cluster_wait();
  } else {
    setmaxnreg_inc<232>();
    consume(a, warp);
    cluster_arrive(), cluster_wait();  // The partner no longer signals our barriers.
  }
}
