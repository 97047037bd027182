// The kernel for prompts. A file that includes it defines `Arguments`, and `Source`: which query
// tile and head a job is, and where their keys (kind 0) and values come from.
//
// One warp takes jobs from a shared counter and loads their tiles. Two warpgroups ping-pong on the
// tensor cores, so that one's softmax runs beside the other's matmuls. Three more warps upcast an
// 8-bit cache's tiles where they land.

constexpr int QUERIES = 128, KEYS = DIM > 128 || INVARIANT ? 64 : 128, PAGES = KEYS / PAGE;
constexpr int STAGES = DIM <= 128 && INVARIANT ? 4 : 2, WARPS = 8;
constexpr int KEY_BYTES = KEYS * KEY_DIM * 2, TILE_BYTES = KEYS * DIM * 2;
constexpr int KEYS_AT = QUERIES * KEY_DIM * 2, VALUES_AT = KEYS_AT + STAGES * KEY_BYTES;
constexpr int OUT_AT = VALUES_AT + STAGES * TILE_BYTES;
constexpr int OUT_COLUMNS = KEY_DIM > DIM ? 32 : DIM > 128 ? 64 : DIM;
constexpr int OUT_PITCH = OUT_COLUMNS * 2 + 16;

struct Job {
  int token, head, start, count;  // A count of 0 ends the block.
};

__shared__ Barrier job_full, job_empty, full[2][STAGES], empty[2][STAGES];  // Keys, then values.
__shared__ Job posted;

#ifdef CACHED
#include "prefill_fp8.cuh"
#else
constexpr int FILLERS = 1;

// Tiles are ready as they arrive.
struct Arrivals {
  INLINE Barrier& announce(int kind, int stage) { return full[kind][stage]; }
  INLINE void close() {}
};
#endif

INLINE void load(const Arguments& a, u32 memory) {
  int jobs = a.jobs(), parity = 1;
  u64 policy = cache_policy(false);
  PipelineState keys, values;
  Arrivals arrivals;
  pdl_wait();
  // Every block draws one number past the last job, and the final draw resets the counter.
  for (int number; (number = atomicInc(a.counter, jobs + gridDim.x - 1)) < jobs; parity ^= 1) {
    Source source(a, number);
    int4 q_tile = source.q_tile;
    int head = source.head, end = q_tile.z + q_tile.w, last_page = (end - 1) / PAGE;
    auto load_tile = [&](int kind, PipelineState& pipe, int page) {
      int blocks[PAGES];
      UNROLL for (int i = 0; i < PAGES; i++) blocks[i] = source.block(a, min(page + i, last_page));
      u32 to = memory + (kind ? VALUES_AT : KEYS_AT) + pipe.stage * (kind ? TILE_BYTES : KEY_BYTES);
      to += (SLICES - LOADED_SLICES) * KEYS * ROW_BYTES;
      empty[kind][pipe.stage].wait(pipe.parity ^ 1);
      Barrier& arrived = arrivals.announce(kind, pipe.stage);
      arrived.expect_tx(LOADED_SLICES * KEYS * ROW_BYTES + (kind ? 0 : KEY_BYTES - TILE_BYTES));
      UNROLL for (int i = 0; i < PAGES; i++)
        source.load<KEYS>(
            a, kind, blocks[i], page_shift(page + i, end), to + i * PAGE * ROW_BYTES, arrived);
      pipe.advance(STAGES);
    };
    int first_page = first_visible(q_tile.z) / PAGE;
    load_tile(0, keys, first_page);
    job_empty.wait(parity);
    posted = {q_tile.x, head, q_tile.z, q_tile.w};
    job_full.expect_tx(KEYS_AT);
    UNROLL for (int slice = 0; slice < KEY_DIM / 64; slice++)
      tma_load(memory + slice * QUERIES * ROW_BYTES, a.qkv, q_tile.x, head * KEY_DIM + slice * 64,
               job_full, policy);
    NO_UNROLL for (int page = first_page; page <= last_page; page += PAGES) {
      if (page + PAGES <= last_page) load_tile(0, keys, page + PAGES);  // Keys go a tile ahead.
      load_tile(1, values, page);
    }
  }
  job_empty.wait(parity);
  posted.count = 0;
  job_full.arrive();
  arrivals.close();
  pdl_launch_dependents();
}

// Through shared memory, so that a warp writes whole lines.
INLINE void store(const Arguments& a, Job job, Softmax<KEYS>& s, char* memory, int warp) {
  int lane = threadIdx.x % 32;
  char* rows = memory + OUT_AT + warp * 16 * OUT_PITCH;
  float scales[2];
  UNROLL for (int row = 0; row < 2; row++) {
    scales[row] = 1 / row_sum(s.total[row]);
#ifdef CACHED
    scales[row] *= a.scales[1];
#endif
  }
  constexpr int LANES = OUT_COLUMNS / 8;
  UNROLL for (int first = 0; first < DIM; first += OUT_COLUMNS) {
    UNROLL for (int row = 0; row < 2; row++) {
      u32* pairs = (u32*)(rows + (lane / 4 + 8 * row) * OUT_PITCH) + lane % 4;
      UNROLL for (int j = 0; j < LANES; j++) {
        int i = first / 2 + 4 * j + 2 * row;
        pairs[4 * j] = pack(s.out[i] * scales[row], s.out[i + 1] * scales[row]);
      }
    }
    __syncwarp();
    uint4* out = (uint4*)(a.out + (u64(job.token + warp * 16) * HEADS + job.head) * DIM + first);
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      int row = i * (32 / LANES) + lane / LANES;
      if (warp * 16 + row < job.count)
        out[row * HEADS * DIM / 8 + lane % LANES] =
            ((uint4*)(rows + row * OUT_PITCH))[lane % LANES];
    }
    __syncwarp();
  }
}

INLINE void attend(const Arguments& a, char* memory, int warp) {
  int group = warp / 4;
  u32 base = smem_addr(memory), queries = base + group * 64 * ROW_BYTES;
  auto release = [](Barrier& barrier) { if (threadIdx.x % 32 == 0) barrier.arrive(); };
  Softmax<KEYS> s;
  PipelineState keys, values;
  if (group) bar_arrive(1, 256);
  for (int parity = 0;; parity ^= 1) {
    job_full.wait(parity);
    Job job = posted;
    int end = __shfl_sync(~0u, job.start + job.count, 0);
    int first_page = WINDOW ? __shfl_sync(~0u, first_visible(job.start) / PAGE, 0) : 0;
    int tiles = (end - first_page * PAGE + KEYS - 1) / KEYS;
    if (__all_sync(~0u, job.count == 0)) return;
    int position = job.start + warp * 16 + threadIdx.x % 32 / 4;
#ifdef CACHED
    convert_queries(memory, warp, a.scales[0]);
#endif

    auto issue_qk = [&] {
      bar_sync(1 + group, 256);
      s.issue_qk<QUERIES>(queries, base + KEYS_AT + keys.stage * KEY_BYTES);
    };
    auto exponentiate = [&](int tile) {
      fence_operands(s.scores);
      release(empty[0][keys.stage]), keys.advance(STAGES);
      if (tile == tiles - 1) release(job_empty);
      int page = first_page + tile * PAGES;
      if (!CAUSAL) {
        if (page * PAGE + KEYS > end) s.mask(page, end, end - 1, end - 1);
      } else if (page * PAGE + KEYS > job.start + 1 ||
                 (WINDOW && page * PAGE < first_visible(end - 1))) {
        s.mask(page, end, position, position + 8);
      }
      s.exponentiate();
      fence_operands(s.scores);
      // Being a branch, this also keeps the assembler from waiting for the values first.
      if (tile < tiles - 1) full[0][keys.stage].wait(keys.parity);
    };
    auto issue_pv = [&] {
      full[1][values.stage].wait(values.parity);
      s.issue_pv(base + VALUES_AT + values.stage * TILE_BYTES);
    };
    auto finish_pv = [&] {
      wgmma_wait<0>();
      fence_operands(s.out);
      release(empty[1][values.stage]), values.advance(STAGES);
    };

    full[0][keys.stage].wait(keys.parity);
    issue_qk();
    bar_arrive(2 - group, 256);
    s.reset();
#if SINKS
    UNROLL for (int row = 0; row < 2; row++) s.add_sink(row, a.sinks[job.head]);
#endif
    wgmma_wait<0>();
    exponentiate(0);
    s.rescale_and_pack();
    NO_UNROLL for (int tile = 1; tile < tiles; tile++) {
      issue_qk();
      issue_pv();
      bar_arrive(2 - group, 256);
      wgmma_wait<1>();
      exponentiate(tile);
      finish_pv();
      s.rescale_and_pack();
    }
    issue_pv();
    finish_pv();
    store(a, job, s, memory, warp);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32 + 128, 1)
NAME(const __grid_constant__ Arguments a) {
  if (threadIdx.x == 0) {
    a.prefetch_maps();
    job_full.init(1), job_empty.init(WARPS);
    for (int i = 0; i < 2 * STAGES; i++)
      full[i % 2][i / 2].init(FILLERS), empty[i % 2][i / 2].init(WARPS);
#ifdef CACHED
    for (Barrier& barrier : landed) barrier.init(1);
#endif
    fence_barrier_init();
  }
  __syncthreads();
  int warp = warp_index();
  if (warp >= WARPS) {
    setmaxnreg_dec<40>();
    if (warp == WARPS && elect_one()) load(a, smem_addr(tile_memory()));
#ifdef CACHED
    if (warp > WARPS) upcast_tiles(tile_memory(), warp - WARPS - 1);
#endif
  } else {
    setmaxnreg_inc<232>();
    pdl_wait();
    attend(a, tile_memory(), warp);
  }
}
