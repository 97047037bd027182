// A split-K matmul for few tokens, where reading the weights takes most of the time.
//
// A block multiplies ROWS weight rows by TOKENS tokens, over one split of the inner dimension. The
// weights are the left operand, so TOKENS can be any multiple of 16. The grid is (CLUSTER, SPLITS,
// the rest). The L2 cache's speed is a limit too, so a cluster's blocks take turns to load the
// tokens for all of them.
//
// The weights have BITS 16, 8 or 4. With 8, they and the tokens are FP8, scaled as in `gemm.cu`.

#include "ptx.cuh"
#include "activation.cuh"

struct Arguments {
  TensorMap weights, x;
  const Half* bias;
  Half* out;
  float* partials;
  u32* counters;
  const void* scales;  // FP8: floats. Integers: a float16 for each group of each row.
  const Half* offsets;  // Of integers, if OFFSETS. Like their scales.
  const float* token_scales;  // FP8.
  int tokens, outputs, steps, stages, token_tiles;
};

constexpr int GROUPS = ROWS == 64 ? 1 : 2, WORKERS = 128 * GROUPS;
constexpr int TILES = ROWS / 64 / GROUPS;  // For each warpgroup.
constexpr bool MANY_REGISTERS = THREADS == 384;  // The loader's warpgroup gives up its own.
constexpr int COLUMNS = GATED ? ROWS / 2 : ROWS;  // Of the output.
// A step takes this much of each weight row, and SLICES whole rows of a tile for each token.
constexpr int WEIGHT_BYTES = BITS == 4 ? 64 : 128, SLICES = BITS == 4 ? 2 : 1;
constexpr int TOKENS_AT = ROWS * WEIGHT_BYTES, SLICE_BYTES = TOKENS * ROW_BYTES;
constexpr int STAGE_BYTES = TOKENS_AT + SLICES * SLICE_BYTES;
constexpr int PITCH = ROWS + 4;  // Of the sums in shared memory, clear of bank conflicts.
constexpr int MAX_STAGES = 24, MAX_SPLITS = 8;
constexpr bool BY_BLOCK = BITS == 8 && GROUP, BY_ROW = BITS == 8 && !GROUP;  // FP8's scales.

struct Work {
  int column, token, first_step, steps;
};

__shared__ Barrier full[MAX_STAGES], empty[MAX_STAGES], exchanged;

// With scales by block, the tokens' scales for each stage follow the last one.
INLINE int token_scales_at(const Arguments& a, int stage) {
  return a.stages * STAGE_BYTES + stage * TOKENS * 4;
}

INLINE void load(const Arguments& a, Work work, u32 tiles) {
  u64 policy = cache_policy(a.token_tiles == 1), keep = cache_policy(false);
  int scale_pitch = (a.tokens + 3) / 4 * 4;
  int scale_bytes = BY_BLOCK ? 4 * min(TOKENS, scale_pitch - work.token) : 0;
  auto weights = [&](int step, int stage) {
    u32 to = tiles + stage * STAGE_BYTES;
    int inner = (work.first_step + step) * (WEIGHT_BYTES / 2);
    int second = GATED ? a.outputs : ROWS / 2;
    full[stage].expect_tx(STAGE_BYTES + scale_bytes);
    tma_load(to, a.weights, work.column, inner, full[stage], policy);
    tma_load(to + TOKENS_AT / 2, a.weights, work.column + second, inner, full[stage], policy);
  };
  auto inputs = [&](int step, int stage) {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      int inner = ((work.first_step + step) * SLICES + slice) * 64;
      u32 to = tiles + stage * STAGE_BYTES + TOKENS_AT + slice * SLICE_BYTES;
      if (CLUSTER == 1) tma_load(to, a.x, work.token, inner, full[stage], keep);
      else if ((step * SLICES + slice) % CLUSTER == blockIdx.x)
        tma_multicast<CLUSTER>(to, a.x, work.token, inner, full[stage]);
    }
    if (BY_BLOCK) {
      const float* scales = a.token_scales + (work.first_step + step) * scale_pitch + work.token;
      bulk_load(tiles + token_scales_at(a, stage), scales, scale_bytes, full[stage], keep);
    }
  };
  int ahead = min(a.stages, work.steps);
  NO_UNROLL for (int step = 0; step < ahead; step++) weights(step, step);
  pdl_wait();
  NO_UNROLL for (int step = 0; step < ahead; step++) inputs(step, step);
  PipelineState pipe;
  NO_UNROLL for (int step = ahead; step < work.steps; step++, pipe.advance(a.stages)) {
    empty[pipe.stage].wait(pipe.parity);
    weights(step, pipe.stage);
    inputs(step, pipe.stage);
  }
}

using Accumulator = float[TILES][TOKENS / 2];

// Of the block's rows, the first of the two that a thread has in each of its tiles.
INLINE int own_row(int warp) { return warp / 4 * TILES * 64 + warp % 4 * 16 + threadIdx.x % 32 / 4; }

// Which of the weight's rows that is. Those past its end are never stored.
INLINE int weight_row(const Arguments& a, Work work, int row) {
  int column = min(work.column + row % COLUMNS, a.outputs - 1);
  return column + row / COLUMNS * a.outputs;
}

// Hands the stage of the step before `step` back to the loaders.
INLINE void release(const Arguments& a, Work work, int step, int stage) {
  int lane = threadIdx.x % 32;
  if (step && step - 1 + a.stages < work.steps && lane < CLUSTER) {
    if (CLUSTER > 1) empty[stage].arrive_remote(lane);
    else empty[stage].arrive();
  }
}

#if BITS == 4
#include "matmul_int4.cuh"
#elif GROUP
#include "matmul_blocks.cuh"
#else
INLINE void mainloop(const Arguments& a, Work work, char* memory, int warp, Accumulator& d) {
  int first_row = warp / 4 * TILES * 64, last_stage = 0;
  PipelineState pipe;
  NO_UNROLL for (int step = 0; step < work.steps; step++, pipe.advance(a.stages)) {
    u32 stage = smem_addr(memory) + pipe.stage * STAGE_BYTES;
    u64 left = smem_desc(stage + first_row * ROW_BYTES), right = smem_desc(stage + TOKENS_AT);
    full[pipe.stage].wait(pipe.parity);
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; k++)
      UNROLL for (int t = 0; t < TILES; t++) {
        u64 rows = left + t * 4 * ROW_BYTES + 2 * k;
        if (BITS == 8) wgmma_fp8(d[t], rows, right + 2 * k, step || k);
        else wgmma(d[t], rows, right + 2 * k, step || k);
      }
    wgmma_commit();
    wgmma_wait<1>();
    release(a, work, step, last_stage);
    last_stage = pipe.stage;
  }
}
#endif

// Leaves sums[token * PITCH + row] where the tiles were.
INLINE void multiply(const Arguments& a, Work work, char* memory, int warp) {
  __shared__ float token_scales[BY_ROW ? TOKENS : 1];
  float row_scales[2 * TILES];
  if (BY_ROW) {
    UNROLL for (int i = 0; i < 2 * TILES; i++) {
      int row = weight_row(a, work, own_row(warp) + i / 2 * 64 + i % 2 * 8);
      row_scales[i] = __ldg((const float*)a.scales + row);
    }
    pdl_wait();
    UNROLL for (int first = 0; first < TOKENS; first += WORKERS)
      if (int i = first + threadIdx.x; i < TOKENS)
        token_scales[i] = __ldcg(a.token_scales + min(work.token + i, a.tokens - 1));
    __syncwarp();
  }
  Accumulator d;
  mainloop(a, work, memory, warp, d);
  wgmma_wait<0>();
  UNROLL for (int t = 0; t < TILES; t++) fence_operands(d[t]);
  bar_sync(1, WORKERS);
  int first_token = threadIdx.x % 4 * 2;
  float* sums = (float*)memory + first_token * PITCH + own_row(warp);
  UNROLL for (int i = 0; i < TOKENS / 2; i++)
    UNROLL for (int t = 0; t < TILES; t++) {
      int token = i / 4 * 8 + i % 2, second = i / 2 % 2;
      if (BY_ROW) d[t][i] *= row_scales[2 * t + second] * token_scales[first_token + token];
      sums[token * PITCH + t * 64 + second * 8] = d[t][i];
    }
}

// Each split finishes `share` of the tokens. Afterwards, the part of `sums` that held split s's
// tokens holds split s's sums for ours. One thread calls this.
INLINE void exchange_partials(const Arguments& a, u32 sums, int share) {
  int own = blockIdx.y, tile = blockIdx.z * CLUSTER + blockIdx.x;
  int bytes = share * PITCH * 4;
  char* workspace = (char*)a.partials + u64(tile) * SPLITS * ((TOKENS + MAX_SPLITS) * PITCH * 4);
  NO_UNROLL for (int other = 0; other < SPLITS; other++)
    if (other != own)
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                   :: "l"(workspace + (other * SPLITS + own) * bytes), "r"(sums + other * bytes),
                      "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
  fence_proxy_async();
  // A launch adds MAX_SPLITS to the counter in all, so it never needs a reset.
  u32 step = own ? 1 : MAX_SPLITS + 1 - SPLITS;
  u32 before = atomic_add_acq_rel(a.counters + tile, step);
  for (u32 now = before + step; now / MAX_SPLITS == before / MAX_SPLITS;)
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(a.counters + tile) : "memory");
  fence_proxy_async();
  exchanged.expect_tx((SPLITS - 1) * bytes);
  NO_UNROLL for (int other = 0; other < SPLITS; other++)
    if (other != own)
      bulk_load(sums + other * bytes, workspace + (own * SPLITS + other) * bytes, bytes, exchanged,
                 cache_policy(false));
}

INLINE float4 bias(const Arguments& a, int column) {
  uint2 pairs = a.bias ? *(const uint2*)(a.bias + column) : uint2{};
  float2 low = unpack(pairs.x), high = unpack(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

INLINE float4 total(float4 x, const float* sums, int share) {
  UNROLL for (int split = 0; split < SPLITS; split++) {
    float4 part = *(const float4*)(sums + split * share * PITCH);
    x = {x.x + part.x, x.y + part.y, x.z + part.z, x.w + part.w};
  }
  return x;
}

INLINE void epilogue(const Arguments& a, Work work, const float* sums) {
  int count = min(TOKENS, a.tokens - work.token), share = (count + SPLITS - 1) / SPLITS;
  if (SPLITS > 1) fence_proxy_async_shared();
  bar_sync(1, WORKERS);
  pdl_wait();
  if (SPLITS > 1) {
    if (warp_index() == 0 && elect_one()) exchange_partials(a, smem_addr(sums), share);
    exchanged.wait(0);
  }
  constexpr int LANES = COLUMNS / 4, STRIDE = WORKERS / LANES;
  constexpr int ROUNDS = (TOKENS + SPLITS * STRIDE - 1) / (SPLITS * STRIDE);
  int first = blockIdx.y * share, row = threadIdx.x % LANES * 4, column = work.column + row;
  if (column >= a.outputs) return;
  float4 added = bias(a, column), added_up = bias(a, GATED * a.outputs + column);
  Half* out = a.out + u64(work.token + first) * a.outputs + column;
  _Pragma("unroll 6") for (int round = 0; round < ROUNDS; round++) {
    int i = round * STRIDE + threadIdx.x / LANES;
    const float* own = sums + min(i, share - 1) * PITCH + row;
    float4 x = total(added, own, share), up = {1, 1, 1, 1};
    if (GATED) up = total(added_up, own + COLUMNS, share);
    auto finish = [](float gate, float other) {
      return activate(gate, ACTIVATION) * (GATED ? multiplier(other, ACTIVATION) : 1);
    };
    uint2 result = {pack(finish(x.x, up.x), finish(x.y, up.y)),
                    pack(finish(x.z, up.z), finish(x.w, up.w))};
    if (i < min(share, count - first)) *(uint2*)(out + i * a.outputs) = result;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
matmul(const __grid_constant__ Arguments a) {
  int warp = warp_index(), first_step = a.steps * blockIdx.y / SPLITS;
  Work work = {
      int(blockIdx.z / a.token_tiles * CLUSTER + blockIdx.x) * COLUMNS,
      int(blockIdx.z % a.token_tiles) * TOKENS,
      first_step,
      int(a.steps * (blockIdx.y + 1) / SPLITS) - first_step};
  if (threadIdx.x == WORKERS) prefetch(a.weights), prefetch(a.x), exchanged.init(1);
  if (threadIdx.x < MAX_STAGES)
    full[threadIdx.x].init(1), empty[threadIdx.x].init(CLUSTER * GROUPS * 4);
  fence_barrier_init();
  __syncthreads();
  if (CLUSTER > 1) cluster_arrive(), cluster_wait();
  pdl_launch_dependents();

  if (warp >= WORKERS / 32) {
    if (MANY_REGISTERS) setmaxnreg_dec<40>();
    if (warp == WORKERS / 32 && elect_one()) load(a, work, smem_addr(tile_memory()));
    __syncwarp();
    if (CLUSTER > 1) cluster_arrive(), cluster_wait();
  } else {
    if (MANY_REGISTERS) setmaxnreg_inc<232>();
    multiply(a, work, tile_memory(), warp);
    if (CLUSTER > 1) cluster_arrive();
    epilogue(a, work, (float*)tile_memory());
    if (CLUSTER > 1) cluster_wait();  // Our copies into the other blocks have landed.
  }
}
