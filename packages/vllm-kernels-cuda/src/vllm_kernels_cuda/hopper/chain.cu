// A persistent megakernel that keeps the memory busy: a chain of norms and GEMVs on one token.
//
// Each SM has one block, which takes its share of each layer's rows. One warp streams the weights
// of all layers through a ring, whatever the workers wait for. While the ring is full another goes
// on at the memory's pace, into the L2 cache.
//
// There is no barrier among blocks. A result that the chain needs again is also written to a
// mailbox that starts out EMPTY, and each block polls until it has all of it. Launches use two
// mailboxes by turns, and each empties the one that the next will use.

#include "ptx.cuh"
#include "activation.cuh"

struct Vector {
  Half* data;
  long long mail;  // Its place in the mailbox, or -1.
};

// An RMSNorm if there is a `gamma`, its weight, and then a linear layer if there are outputs.
struct Link {
  Vector x, residual, sum, normed, out;
  const Half *gamma, *bias;
  const u32 *scales, *offsets;  // A word for each slice: FP8's float, or two float16 for 4 bits.
  int inputs, outputs, bits, gated, activation;
  int scale_words, scale_shift;  // In a row of `scales`, which serves 1 << shift of the weights'.
  float eps;
};

struct Arguments {
  TensorMap weights[MAX_LINKS];  // [slices of 128 bytes, rows, 128 bytes]
  Link links[MAX_LINKS];
  Half* mailboxes;
  u32* launches;  // Each block counts them.
  int count, stages, x_bytes, pace;  // `pace` is the clock's cycles for a stage.
};

constexpr int WARPS = 8, WORKERS = 32 * WARPS, MAX_STAGES = 12;
constexpr int UNIT = 8, UNIT_BYTES = UNIT * WARPS * ROW_BYTES;  // Rows, with a slice for each warp.
constexpr int STAGE_BYTES = 2 * UNIT_BYTES + 1024;  // Two units, and their scales and offsets.
constexpr u32 EMPTY = ~0u;  // A pair of NaNs that no conversion gives.

__shared__ Barrier full[MAX_STAGES], empty[MAX_STAGES];

// The block's outputs of a link, `stride` of them to a stage: a gated unit fills one by itself.
struct alignas(16) RowRange {
  int first, end, stride, slices;
};

__shared__ Link links[MAX_LINKS];  // They are read sooner here than among the arguments.
__shared__ RowRange ranges[MAX_LINKS];

#include "chain_loads.cuh"
#include "chain_vectors.cuh"
#include "chain_weights.cuh"

// Each thread adds up the warps' sums for two outputs.
INLINE void epilogue(const Link& link, RowRange range, const float* sums, uint2 bias,
                     Half* mailbox) {
  int own = 2 * threadIdx.x, output = range.first + own;
  if (output >= range.end) return;
  auto total = [&](int row, u32 added) {
    const float4* parts = (const float4*)(sums + row * WARPS);
    float4 a = parts[0], b = parts[1], c = parts[2], d = parts[3];
    return float2{a.x + a.y + (a.z + a.w) + (b.x + b.y + (b.z + b.w)) + unpack(added).x,
                  c.x + c.y + (c.z + c.w) + (d.x + d.y + (d.z + d.w)) + unpack(added).y};
  };
  int row = own + link.gated * (own / UNIT * UNIT);
  float2 x = total(row, bias.x), up = link.gated ? total(row + UNIT, bias.y) : float2{1, 1};
  u32 pair = pack(activate(x.x, link.activation) * up.x, activate(x.y, link.activation) * up.y);
  put(link.out, mailbox, output / 2, pair);
}

INLINE void work(const Arguments& a, char* memory) {
  uint4* x = (uint4*)(memory + a.stages * STAGE_BYTES);
  float* sums = (float*)((char*)x + a.x_bytes);
  __shared__ u32 launch;
  if (threadIdx.x == 0) launch = atomicAdd(a.launches + blockIdx.x, 1);
  bar_sync(1, WORKERS);
  pdl_launch_dependents();  // Only now, so that launches take their numbers in order.
  Half* mailbox = a.mailboxes + launch % 2 * MAILBOX;
  PipelineState pipe;
  NO_UNROLL for (int i = 0; i < a.count; i++) {
    const Link& link = links[i];
    RowRange range = ranges[i];
    if (link.gamma) fetch_gamma(link, x);
    uint2 bias = {};
    if (int pair = range.first / 2 + threadIdx.x; link.bias && pair < link.outputs / 2)
      bias = {((u32*)link.bias)[pair], ((u32*)link.bias)[pair + link.gated * link.outputs / 2]};

    if (!i) pdl_wait();
    if (link.gamma) read_normalized(link, mailbox, x);
    else read_plain(link, mailbox, x);
    if (link.bits == 4) add_up_groups(link, x);
    bar_sync(1, WORKERS);

    if (link.bits == 16) multiply<16>(a, link, range, memory, pipe, x, sums);
    else if (link.bits == 8) multiply<8>(a, link, range, memory, pipe, x, sums);
    else multiply<4>(a, link, range, memory, pipe, x, sums);
    bar_sync(1, WORKERS);
    epilogue(link, range, sums, bias, mailbox);

    if (!i && threadIdx.x >= WORKERS - 32) {  // The warp that is the least likely to have outputs.
      uint4* next = (uint4*)(a.mailboxes + (launch + 1) % 2 * MAILBOX);
      NO_UNROLL for (int j = blockIdx.x * 32 + threadIdx.x % 32; j < MAILBOX / 8;
                     j += gridDim.x * 32)
        next[j] = {EMPTY, EMPTY, EMPTY, EMPTY};
    }
  }
}

// Its registers leave room on the SM for the attention kernel.
extern "C" __global__ void __launch_bounds__(WORKERS + 64, 2)
chain(const __grid_constant__ Arguments a) {
  if (threadIdx.x < MAX_STAGES) full[threadIdx.x].init(1), empty[threadIdx.x].init(WARPS);
  if (threadIdx.x < sizeof(links) / 8)
    ((u64*)links)[threadIdx.x] = ((const u64*)a.links)[threadIdx.x];
  if (int i = threadIdx.x - WORKERS; i >= 0 && i < a.count) {
    const Link& link = a.links[i];
    int units = link.outputs / UNIT;
    if (units) prefetch(a.weights[i]);
    ranges[i] = {int(units * blockIdx.x / gridDim.x) * UNIT,
                 int(units * (blockIdx.x + 1) / gridDim.x) * UNIT,
                 (2 - link.gated) * UNIT, link.inputs * link.bits / 8 / ROW_BYTES};
    progress = 0;
  }
  fence_barrier_init();
  __syncthreads();
  int warp = warp_index();
  if (warp < WARPS) work(a, tile_memory());
  else if (warp == WARPS) load(a, smem_addr(tile_memory()));
  else if (elect_one()) prefetch_ahead(a);
}
