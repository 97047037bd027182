// A persistent grouped GEMM for experts with FP4 weights, which are decoded in registers.
//
// The weights are the left operand. A tile is 256 of their rows by TOKENS pairs of a token and that
// expert, so narrow tiles run at the memory's speed and wide ones at the tensor cores'. The rows
// come in two halves, which if GATED are the gate projection's and the up projection's.

#include "ptx.cuh"
#include "activation.cuh"
#include "e2m1.cuh"

struct Arguments {
  TensorMap weights;
  const uint4* x;  // A row for each `sharing` pairs.
  const int* lists;  // [experts, tokens]: each expert's pairs.
  const int* counts;
  const u32* scales;  // A byte for each GROUP inputs of a row, in whole steps.
  const float* row_scales;
  const Half* bias;
  Half* out;  // A row for each pair.
  int tokens, sharing, experts, inputs, outputs;
};

constexpr int HALF_ROWS = 128, WARPS = 8, COLUMNS = GATED ? HALF_ROWS : 2 * HALF_ROWS;
constexpr int STEP = 128, WEIGHT_BYTES = STEP / 2, SLICE_BYTES = TOKENS * ROW_BYTES;
constexpr int SCALE_WORDS = 32 / GROUP;  // Of a row, in a step.
constexpr int PRODUCERS = 128, COPIES = 8 * TOKENS / PRODUCERS;
constexpr int BAND = 16;  // Tiles of pairs that stay in the L2 cache while the weights go by.

struct Stage {
  char x[2][SLICE_BYTES], weights[2][HALF_ROWS * WEIGHT_BYTES];
};

constexpr int STAGES = (SHARED_BYTES - 256 - 2 * SLICE_BYTES) / sizeof(Stage);

struct Shared {
  Stage stages[STAGES];
  char results[2][SLICE_BYTES];  // For each warpgroup, 64 columns.
  Barrier full[STAGES], empty[STAGES];
};

extern __shared__ __align__(1024) Shared shared[];

// Goes through this block's tiles.
struct Tile {
  int number = blockIdx.x, first_number = 0;
  int expert = 0, first_pair, count, column;

  INLINE bool next(const Arguments& a) {
    int across = (a.outputs + COLUMNS - 1) / COLUMNS;
    NO_UNROLL for (; expert < a.experts; expert++) {
      int pairs = __shfl_sync(~0u, a.counts[expert], 0);
      int down = (pairs + TOKENS - 1) / TOKENS, own = number - first_number;
      if (own < down * across) {
        int top = own / (BAND * across) * BAND, rest = own - top * across;
        int height = min(BAND, down - top);
        first_pair = (top + rest % height) * TOKENS, column = rest / height * COLUMNS;
        count = pairs - first_pair, number += gridDim.x;
        return true;
      }
      first_number += down * across;
    }
    return false;
  }
  // Or -1, past the last.
  INLINE int pair(const Arguments& a, int i) const {
    return i < count ? a.lists[expert * a.tokens + first_pair + i] : -1;
  }
  // Among all experts' weights. Rows past the end are never stored.
  INLINE int row(const Arguments& a, int half, int i) const {
    int rows = a.outputs * (1 + GATED);
    return expert * rows + min(column + half * (GATED ? a.outputs : HALF_ROWS) + i, rows - 1);
  }
};

INLINE int count_steps(const Arguments& a) { return (a.inputs + STEP - 1) / STEP; }

// Where 8 features of a pair lie in a slice.
INLINE int swizzled(int row, int part) { return row * ROW_BYTES + (part ^ row % 8) * 16; }

INLINE void produce(const Arguments& a, int thread, bool first_warp) {
  u64 policy = cache_policy(TOKENS < 128);
  PipelineState pipe;
  for (Tile tile; tile.next(a);) {
    u32 lines[COPIES];  // Eight threads copy a pair's inputs. These count in 16 bytes.
    UNROLL for (int i = 0; i < COPIES; i++) {
      int pair = tile.pair(a, (thread + i * PRODUCERS) / 8);
      lines[i] = pair < 0 ? ~0u : u32(pair) / a.sharing * (a.inputs / 8) + thread % 8;
    }
    NO_UNROLL for (int step = 0; step < count_steps(a); step++, pipe.advance(STAGES)) {
      Stage& stage = shared->stages[pipe.stage];
      Barrier& full = shared->full[pipe.stage];
      shared->empty[pipe.stage].wait(pipe.parity ^ 1);
      if (first_warp && elect_one()) {
        full.expect_tx(sizeof(stage.weights));
        UNROLL for (int half = 0; half < 2; half++)
          tma_load(smem_addr(stage.weights[half]), a.weights, tile.row(a, half, 0),
                   step * WEIGHT_BYTES / 2, full, policy);
      }
      NO_UNROLL for (int slice = 2 * step; slice < min(2 * step + 2, a.inputs / 64); slice++)
        UNROLL for (int i = 0; i < COPIES; i++) {
          u32 place = swizzled(thread / 8 + i * PRODUCERS / 8, thread % 8);
          if (lines[i] != ~0u)
            cp_async<16>(smem_addr(stage.x[slice % 2]) + place, a.x + (lines[i] + slice * 8));
        }
      full.arrive_after_cp_async();
      __syncwarp();
    }
  }
}

using Accumulator = float[2][TOKENS / 2];

// A thread has two rows in each half.
INLINE int own_row(int warp, int i) { return warp * 16 + threadIdx.x % 32 / 4 + i % 2 * 8; }

// The scales of a thread's rows. The four lanes that share those each fetch one word of four.
struct RowScales {
  u32 starts[4], held[4], later[4], words[4];

  INLINE void fetch(const Arguments& a, int first) {
    int word = min(first + int(threadIdx.x % 4), count_steps(a) * SCALE_WORDS - 1);
    UNROLL for (int i = 0; i < 4; i++) later[i] = __ldg(a.scales + (starts[i] + word));
  }
  INLINE void select(const Arguments& a, int word) {
    if (word % 4 == 0) {
      UNROLL for (int i = 0; i < 4; i++) held[i] = later[i];
      fetch(a, word + 4);
    }
    UNROLL for (int i = 0; i < 4; i++) words[i] = __shfl_sync(~0u, held[i], word % 4, 4);
  }
};

INLINE void release(int stage) {
  if (threadIdx.x % 32 == 0) shared->empty[stage].arrive();
}

// For a warpgroup whose rows all lie past the end.
INLINE void skip(const Arguments& a, PipelineState& pipe) {
  NO_UNROLL for (int step = 0; step < count_steps(a); step++, pipe.advance(STAGES))
    shared->full[pipe.stage].wait(pipe.parity), release(pipe.stage);
}

INLINE void mainloop(const Arguments& a, Tile tile, int warp, PipelineState& pipe, Accumulator& d) {
  int steps = count_steps(a), last_stage = 0;
  RowScales scales;
  UNROLL for (int i = 0; i < 4; i++)
    scales.starts[i] = u32(tile.row(a, i / 2, own_row(warp, i))) * (steps * SCALE_WORDS);
  scales.fetch(a, 0);
  int line = own_row(warp, 0);  // TMA swizzles rows of 64 bytes by twos.
  line = line * WEIGHT_BYTES + (threadIdx.x % 4 ^ line / 2 % 4) * 16;
  NO_UNROLL for (int step = 0; step < steps; step++, pipe.advance(STAGES)) {
    Stage& stage = shared->stages[pipe.stage];
    u64 right = smem_desc(smem_addr(stage.x));
    shared->full[pipe.stage].wait(pipe.parity);
    uint4 weights[4];  // A word for each chunk of 32 inputs.
    UNROLL for (int i = 0; i < 4; i++)
      weights[i] = *(const uint4*)(stage.weights[i / 2] + line + i % 2 * 8 * WEIGHT_BYTES);
    UNROLL for (int chunk = 0; chunk < 4; chunk++) {
      if (chunk == 2 && step * STEP + 64 == a.inputs) break;
      if (chunk * SCALE_WORDS % 4 == 0) scales.select(a, (4 * step + chunk) * SCALE_WORDS / 4);
      u32 left[2][2][4];
      UNROLL for (int k = 0; k < 2; k++)
        UNROLL for (int i = 0; i < 4; i++) {
          u32 word = ((const u32*)&weights[i])[chunk];
          u32 factors = e2m1_factors(scales.words[i], (2 * chunk + k) * 16 / GROUP % 4);
          UNROLL for (int j = 0; j < 2; j++)
            left[k][i / 2][2 * j + i % 2] = decode_e2m1(word, 2 * k + j, factors);
        }
      wgmma_fence();
      UNROLL for (int i = 0, k = 2 * chunk; i < 2; i++, k++)
        UNROLL for (int half = 0; half < 2; half++)
          wgmma(d[half], left[i][half], right + k / 4 * (SLICE_BYTES / 16) + k % 4 * 2, step || k);
      wgmma_commit();
      wgmma_wait<1>();
      if (!chunk && step) release(last_stage);
    }
    last_stage = pipe.stage;
  }
  wgmma_wait<0>();
  fence_operands(d[0]), fence_operands(d[1]);
  release(last_stage);
}

// What a thread needs to store its results.
struct Constants {
  float factors[4];
  Half biases[4];
  int pairs[TOKENS / 16];

  INLINE Constants(const Arguments& a, Tile tile, int warp) {
    UNROLL for (int i = 0; i < 4; i++) {
      int row = tile.row(a, i / 2, own_row(warp, i));
      factors[i] = a.row_scales[row], biases[i] = a.bias ? a.bias[row] : 0;
    }
    UNROLL for (int i = 0; i < TOKENS / 16; i++)
      pairs[i] = tile.pair(a, threadIdx.x % 128 / 8 + 16 * i);
  }
};

// Through shared memory, which turns rows of features into rows of pairs.
INLINE void store(const Arguments& a, Tile tile, int warp, Constants& constants, Accumulator& d) {
  int lane = threadIdx.x % 32, thread = threadIdx.x % 128;
  auto& pairs = constants.pairs;
  auto sum = [&](int half, int i) {
    int row = 2 * half + i / 2 % 2;
    return d[half][i] * constants.factors[row] + unpack(constants.biases[row]).x;
  };
  char* results = shared->results[warp / 4];
  UNROLL for (int half = 0; half < 2 - GATED; half++) {
    auto result = [&](int i) {
      return activate(sum(half, i), ACTIVATION) * (GATED ? multiplier(sum(1, i), ACTIVATION) : 1);
    };
    bar_sync(1 + warp / 4, 128);  // The last results have been read.
    UNROLL for (int first = 0; first < TOKENS; first += 16) {
      u32 words[4];
      UNROLL for (int i = 0; i < 4; i++)
        words[i] = pack(result(first / 2 + 2 * i), result(first / 2 + 2 * i + 1));
      int place = swizzled(first + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2);
      stmatrix<true>(smem_addr(results) + place, words);
    }
    bar_sync(1 + warp / 4, 128);
    int column = tile.column + half * HALF_ROWS + warp / 4 * 64 + thread % 8 * 8;
    UNROLL for (int i = 0; i < TOKENS / 16; i++)
      if (pairs[i] >= 0 && column < a.outputs)
        *(uint4*)(a.out + u64(pairs[i]) * a.outputs + column) =
            *(const uint4*)(results + swizzled(thread / 8 + 16 * i, thread % 8));
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + PRODUCERS, 1)
NAME(const __grid_constant__ Arguments a) {
  if (threadIdx.x == 0) prefetch(a.weights);
  if (threadIdx.x < STAGES)
    shared->full[threadIdx.x].init(1 + PRODUCERS), shared->empty[threadIdx.x].init(WARPS);
  fence_barrier_init();
  __syncthreads();
  pdl_launch_dependents();
  pdl_wait();
  int warp = warp_index();
  if (warp >= WARPS) {
    setmaxnreg_dec<40>();
    produce(a, threadIdx.x % PRODUCERS, warp == WARPS);
  } else {
    setmaxnreg_inc<232>();
    PipelineState pipe;
    for (Tile tile; tile.next(a);) {
      if (tile.column + warp / 4 * 64 >= a.outputs) {
        skip(a, pipe);
        continue;
      }
      Accumulator d;
      Constants constants(a, tile, warp);
      mainloop(a, tile, warp, pipe, d);
      store(a, tile, warp, constants, d);
    }
  }
}
