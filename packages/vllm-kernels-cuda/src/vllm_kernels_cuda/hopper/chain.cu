// A persistent megakernel that keeps the memory busy: a chain of norms and GEMVs on one token.
//
// Each SM has one block, which takes its share of each layer's rows. One warp streams the weights
// of all layers through a ring, whatever the workers wait for. While the ring is full another goes
// on at the memory's pace, into the L2 cache.
//
// There is no barrier among blocks. A result that the chain needs again is also written to a
// mailbox that starts out EMPTY, and each block polls until it has all of it. Launches use two
// mailboxes by turns, and each empties the one that the next will use.
//
// If the model has EXPERTS, a launch may also hold one router and the experts that it chooses.

#include "ptx.cuh"
#include "activation.cuh"
#include "e2m1.cuh"

struct Vector {
  Half* data;
  long long mail;  // Its place in the mailbox, or -1.
};

enum Role {
  DENSE,
  ROUTER,  // Its outputs are floats.
  EXPERTS_UP,  // Its outputs are those of each chosen expert, end to end.
  EXPERTS_DOWN,  // Its inputs are those. It adds up the experts' results, and any `residual`.
};

enum Scaling { UNSCALED, SUM, NORMED, OUT_BY_SIGMOID };

// An RMSNorm if there is a `gamma`, its weight, and then a linear layer if there are outputs.
struct Link {
  Vector x, residual, sum, normed, out;
  Vector factor, scaled;  // If given, one number, and the result that `scaling` makes of it.
  const Half *gamma, *bias;
  const u32 *scales, *offsets;  // A word for each slice: FP8's float, or two float16 for 4 bits.
  const float* row_scales;  // Of FP4, for which a slice has two words of `scales`.
  int inputs, outputs, bits, gated, activation;
  int scale_words, scale_shift;  // In a row of `scales`, which serves 1 << shift of the weights'.
  int kind, inner;  // Its role, and an expert's inner features.
  int scaling;
  short in_flight, resident;  // In stages. Whether the link before left `x` in shared memory.
  float eps;

  INLINE bool is(Role role) const { return EXPERTS ? kind == role : role == DENSE; }
  INLINE bool has_experts() const { return is(EXPERTS_UP) || is(EXPERTS_DOWN); }
  INLINE bool is_fp4() const { return FP4 && row_scales; }
  INLINE int places() const { return is(EXPERTS_DOWN) ? TOP_K : 1; }  // Terms of an output.
  INLINE int passes() const { return (places() + 1) / 2; }  // A stage has a unit for each of two.
  INLINE int row_inputs() const { return is(EXPERTS_DOWN) ? inner : inputs; }
  INLINE int up_offset() const { return gated * (is(EXPERTS_UP) ? inner : outputs); }  // In rows.
};

struct Arguments {
  TensorMap weights[MAX_LINKS];  // [slices of 128 bytes, rows, 128 bytes]
  Link links[MAX_LINKS];
  Half* mailboxes;
  u32* launches;  // Each block counts them.
  const float *choice_bias, *logit_bias, *expert_scales;  // The router's, if it has them.
  int* ids;  // Its results, or null if there is none.
  float* topk_weights;
  int count, router_link, stages, x_bytes, pace;  // `pace` is the clock's cycles for a stage.
};

constexpr int WARPS = 8, WORKERS = 32 * WARPS, MAX_STAGES = 12;
constexpr int UNIT = 8, UNIT_BYTES = UNIT * WARPS * ROW_BYTES;  // Rows, with a slice for each warp.
constexpr int STAGE_BYTES = 2 * UNIT_BYTES + 1024;  // Two units, and their scales and offsets.
constexpr u32 EMPTY = ~0u;  // A pair of NaNs that no conversion gives.

__shared__ Barrier full[MAX_STAGES], empty[MAX_STAGES];

// The block's outputs of a link, `stride` of them to a stage: a gated unit fills one by itself,
// as does one of two experts.
struct alignas(16) RowRange {
  int first, end, stride, slices;
};

__shared__ Link links[MAX_LINKS];  // They are read sooner here than among the arguments.
__shared__ RowRange ranges[MAX_LINKS];
__shared__ u32 launch;

#include "chain_vectors.cuh"
#include "chain_router.cuh"
#include "chain_loads.cuh"
#include "chain_weights.cuh"
#include "chain_epilogue.cuh"

INLINE void work(const Arguments& a, char* memory) {
  uint4* x = (uint4*)(memory + a.stages * STAGE_BYTES);
  float* sums = (float*)((char*)x + a.x_bytes);
  if (threadIdx.x == 0) launch = atomicAdd(a.launches + blockIdx.x, 1);
  bar_sync(1, WORKERS);
  pdl_launch_dependents();  // Only now, so that launches take their numbers in order.
  Half* mailbox = a.mailboxes + launch % 2 * MAILBOX;
  PipelineState pipe;
  NO_UNROLL for (int i = 0; i < a.count; i++) {
    const Link& link = links[i];
    RowRange range = ranges[i];
    if (link.gamma) fetch_gamma(link, x);
    if (!i) pdl_wait();
    if (link.gamma) read_normalized(link, mailbox, x);
    else if (!link.resident) read_plain(link, mailbox, x);
    if (link.bits == 4 && !link.is_fp4()) add_up_groups(link, x);
    if (link.has_experts()) chosen.wait(0);
    Epilogue epilogue(link, range, mailbox);
    bar_sync(1, WORKERS);

    float* own = sums;
    NO_UNROLL for (int pass = 0; pass < link.passes(); pass++) {
      const uint4* inputs = x + 2 * pass * range.slices * (ROW_BYTES / link.bits);
      if (link.bits == 16) multiply<16>(a, link, range, memory, pipe, inputs, own);
      else if (link.bits == 8) multiply<8>(a, link, range, memory, pipe, inputs, own);
      else if (link.is_fp4()) multiply<4, true>(a, link, range, memory, pipe, inputs, own);
      else multiply<4>(a, link, range, memory, pipe, inputs, own);
    }
    bar_sync(1, WORKERS);
    epilogue.run(link, range, sums, mailbox);
    if (link.is(ROUTER) && threadIdx.x == 0) scored.arrive();

    if (!i && threadIdx.x >= WORKERS - 32) {  // The warp that is the least likely to have outputs.
      uint4* next = (uint4*)(a.mailboxes + (launch + 1) % 2 * MAILBOX);
      NO_UNROLL for (int j = blockIdx.x * 32 + threadIdx.x % 32; j < MAILBOX / 8;
                     j += gridDim.x * 32)
        next[j] = {EMPTY, EMPTY, EMPTY, EMPTY};
    }
  }
}

// Its registers leave room on the SM for the attention kernel.
extern "C" __global__ void __maxnreg__(96) chain(const __grid_constant__ Arguments a) {
  if (threadIdx.x < MAX_STAGES) full[threadIdx.x].init(1), empty[threadIdx.x].init(WARPS);
  static_assert(sizeof(links) / 8 <= THREADS);
  if (EXPERTS && threadIdx.x == 32) scored.init(1), chosen.init(1);
  if (threadIdx.x < sizeof(links) / 8)
    ((u64*)links)[threadIdx.x] = ((const u64*)a.links)[threadIdx.x];
  if (int i = threadIdx.x - WORKERS; i >= 0 && i < a.count) {
    const Link& link = a.links[i];
    int units = link.outputs / UNIT;
    if (units) prefetch(a.weights[i]);
    ranges[i] = {int(units * blockIdx.x / gridDim.x) * UNIT,
                 int(units * (blockIdx.x + 1) / gridDim.x) * UNIT,
                 link.gated || link.is(EXPERTS_DOWN) ? UNIT : 2 * UNIT,
                 (link.row_inputs() * link.bits / 8 + ROW_BYTES - 1) / ROW_BYTES};
    progress = 0;
  }
  fence_barrier_init();
  __syncthreads();
  int warp = warp_index();
  if (warp < WARPS) work(a, tile_memory());
  else if (warp == WARPS) load(a, smem_addr(tile_memory()));
  else if (EXPERTS && warp == WARPS + 2) route(a);
  else if (elect_one()) prefetch_ahead(a);
}
