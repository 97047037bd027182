// Cross-attention on an encoder's features, which are both the keys and the values of every head.
// A block has one token, whose queries are as wide as a feature, and some tiles of its keys.
//
// There are few heads, so the matmuls are transposed: their rows are keys, and then features.
// One warp loads tiles, by slices of 64 features. One warpgroup scores a tile and hands its weights
// to two more, which each sum half of the slices. A slice is refilled as soon as it has been summed.

#include "ptx.cuh"

struct Arguments {
  TensorMap queries;  // [tokens * HEADS, WIDTH]
  TensorMap features;  // [slots, LENGTH, WIDTH]
  TensorMap out;  // [blocks * HEADS, WIDTH]
  const int* slots;
  float* lse;  // [blocks, HEADS], in base 2.
  int tiles;  // For a block.
};

constexpr int KEYS = 64, SLICES = WIDTH / 64, OWN = SLICES / 2, ROWS = (HEADS + 7) / 8 * 8;
constexpr int COLUMNS = ROWS / 4;  // The heads that a thread has parts of.
constexpr int SLICE_BYTES = KEYS * ROW_BYTES, HEADS_BYTES = ROWS * ROW_BYTES;
constexpr int WEIGHTS_AT = SLICES * HEADS_BYTES, TILES_AT = WEIGHTS_AT + HEADS_BYTES;
enum { SCORERS = 1, READY, FREE, SUMMERS };  // Named barriers. Each group of summers has one.

__shared__ Barrier queries_full, full[STAGES][SLICES], empty[STAGES][SLICES];
__shared__ float by_warp[4][ROWS], factors[ROWS];

INLINE int column_of(int i) { return i / 4 * 2 + i % 2; }
INLINE int head_of(int column) { return column / 2 * 8 + threadIdx.x % 4 * 2 + column % 2; }
INLINE int block_row() { return (blockIdx.x * gridDim.y + blockIdx.y) * HEADS; }
INLINE u32 slice_at(u32 memory, int stage, int slice) {
  return memory + TILES_AT + (stage * SLICES + slice) * SLICE_BYTES;
}

// From a [64, ROWS] result to a swizzled tile, with a row for each head.
INLINE void store_transposed(u32 tile, const float (&x)[ROWS / 2]) {
  int row = threadIdx.x % 8, part = threadIdx.x / 32 % 4 * 2 + threadIdx.x / 8 % 2;
  UNROLL for (int i = 0; i < ROWS / 2; i += 4)
    stmatrix_transposed(tile + (2 * i + row) * ROW_BYTES + (part ^ row) * 16,
                        pack(x[i], x[i + 1]), pack(x[i + 2], x[i + 3]));
}

INLINE void load(const Arguments& a, u32 memory, int slot, int first, int tiles) {
  u64 policy = cache_policy(true);
  PipelineState pipe;
  NO_UNROLL for (int tile = 0; tile < tiles; tile++, pipe.advance(STAGES)) {
    NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
      Barrier& arrived = full[pipe.stage][slice];
      empty[pipe.stage][slice].wait(pipe.parity ^ 1);
      arrived.expect_tx(SLICE_BYTES);
      tma_load(slice_at(memory, pipe.stage, slice), a.features, slot, (first + tile) * KEYS,
               slice * 64, arrived, policy);
    }
    if (tile) continue;
    pdl_wait();  // The features were there before the step began.
    queries_full.expect_tx(WEIGHTS_AT);
    NO_UNROLL for (int slice = 0; slice < SLICES; slice++)
      tma_load(memory + slice * HEADS_BYTES, a.queries, blockIdx.x * HEADS, slice * 64,
               queries_full, cache_policy(false));
  }
  pdl_launch_dependents();
}

// Each column's values, over the warpgroup.
template <class Join> INLINE void reduce(float (&x)[COLUMNS], Join join) {
  UNROLL for (int c = 0; c < COLUMNS; c++) {
    UNROLL for (int step = 4; step < 32; step *= 2)
      x[c] = join(x[c], __shfl_xor_sync(~0u, x[c], step));
    if (threadIdx.x % 32 < 4) by_warp[threadIdx.x / 32][head_of(c)] = x[c];
  }
  bar_sync(SCORERS, 128);
  UNROLL for (int c = 0; c < COLUMNS; c++) {
    int head = head_of(c);
    x[c] = join(join(by_warp[0][head], by_warp[1][head]), join(by_warp[2][head], by_warp[3][head]));
  }
}

INLINE void score(const Arguments& a, u32 memory, int first, int tiles) {
  float scores[ROWS / 2], top[COLUMNS], total[COLUMNS];
  UNROLL for (int c = 0; c < COLUMNS; c++) top[c] = -1e30f, total[c] = 0;
  PipelineState pipe;
  queries_full.wait(0);
  NO_UNROLL for (int tile = 0; tile < tiles; tile++, pipe.advance(STAGES)) {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      u64 keys = smem_desc(slice_at(memory, pipe.stage, slice));
      u64 queries = smem_desc(memory + slice * HEADS_BYTES);
      full[pipe.stage][slice].wait(pipe.parity);
      wgmma_fence();
      UNROLL for (int k = 0; k < 4; k++) wgmma(scores, keys + 2 * k, queries + 2 * k, slice + k);
      wgmma_commit();
    }
    wgmma_wait<0>();
    fence_operands(scores);
    int key = (first + tile) * KEYS + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    float highest[COLUMNS], weights[ROWS / 2];
    UNROLL for (int c = 0; c < COLUMNS; c++) highest[c] = top[c];
    UNROLL for (int i = 0; i < ROWS / 2; i++) {
      weights[i] = key + i / 2 % 2 * 8 < LENGTH ? scores[i] : __int_as_float(0xFF800000);
      highest[column_of(i)] = fmaxf(highest[column_of(i)], weights[i]);
    }
    reduce(highest, [](float x, float y) { return fmaxf(x, y); });
    bar_sync(FREE, 384);
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      float factor = exp2f(top[c] - highest[c]);
      top[c] = highest[c], total[c] *= factor;
      if (threadIdx.x < 4) factors[head_of(c)] = factor;
    }
    UNROLL for (int i = 0; i < ROWS / 2; i++)
      total[column_of(i)] += weights[i] = exp2f(weights[i] - top[column_of(i)]);
    store_transposed(memory + WEIGHTS_AT, weights);
    fence_proxy_async_shared();
    bar_arrive(READY, 384);
  }
  reduce(total, [](float x, float y) { return x + y; });
  bar_sync(FREE, 384);
  UNROLL for (int c = 0; c < COLUMNS; c++) {
    if (threadIdx.x >= 4) continue;
    factors[head_of(c)] = 1 / total[c];
    if (head_of(c) < HEADS) a.lse[block_row() + head_of(c)] = top[c] + log2f(total[c]);
  }
  bar_arrive(READY, 384);
}

INLINE void sum(const Arguments& a, u32 memory, int tiles, int group) {
  float out[OWN][ROWS / 2] = {};
  auto rescale = [&] {
    bar_arrive(FREE, 384);
    bar_sync(READY, 384);
    UNROLL for (int i = 0; i < ROWS / 2; i++) {
      float factor = factors[head_of(column_of(i))];
      UNROLL for (int j = 0; j < OWN; j++) out[j][i] *= factor;
    }
    UNROLL for (int j = 0; j < OWN; j++) fence_operands(out[j]);
  };
  PipelineState pipe;
  auto release = [&](int j) {
    if (threadIdx.x % 32 == 0) empty[pipe.stage][2 * j + group].arrive();
  };
  NO_UNROLL for (int tile = 0; tile < tiles; tile++, pipe.advance(STAGES)) {
    rescale();
    u64 weights = smem_desc(memory + WEIGHTS_AT);
    UNROLL for (int j = 0; j < OWN; j++) {
      u64 values = smem_desc(slice_at(memory, pipe.stage, 2 * j + group), SLICE_BYTES);
      wgmma_fence();
      UNROLL for (int k = 0; k < 4; k++)
        wgmma_trans_a(out[j], values + k * ROW_BYTES, weights + 2 * k, 1);
      wgmma_commit();
      if (j) wgmma_wait<1>(), release(j - 1);
    }
    wgmma_wait<0>();
    release(OWN - 1);
    UNROLL for (int j = 0; j < OWN; j++) fence_operands(out[j]);
  }
  rescale();
  u32 results = memory + group * HEADS_BYTES;  // In the queries' place.
  UNROLL for (int j = 0; j < OWN; j++) store_transposed(results + 2 * j * HEADS_BYTES, out[j]);
  fence_proxy_async_shared();
  bar_sync(SUMMERS + group, 128);
  if (threadIdx.x % 128) return;
  UNROLL for (int j = 0; j < OWN; j++)
    tma_store(a.out, block_row(), (2 * j + group) * 64, results + 2 * j * HEADS_BYTES);
  tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__(512, 1) NAME(const __grid_constant__ Arguments a) {
  int slot = a.slots[blockIdx.x], first = blockIdx.y * a.tiles;
  int tiles = min(a.tiles, (LENGTH + KEYS - 1) / KEYS - first);
  if (!slot) return pdl_wait();
  if (threadIdx.x == 0) prefetch(a.queries), prefetch(a.features), queries_full.init(1);
  if (threadIdx.x < STAGES * SLICES) (*full)[threadIdx.x].init(1), (*empty)[threadIdx.x].init(4);
  fence_barrier_init();
  __syncthreads();
  u32 memory = smem_addr(tile_memory());
  int warp = warp_index();
  if (warp < 4) {
    setmaxnreg_dec<104>();
    pdl_wait();
    score(a, memory, first, tiles);
  } else if (warp < 12) {
    setmaxnreg_inc<184>();
    pdl_wait();
    sum(a, memory, tiles, warp / 4 - 1);
  } else {
    setmaxnreg_dec<40>();
    if (warp == 12 && elect_one()) load(a, memory, slot, first, tiles);
  }
}
