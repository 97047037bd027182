// What `prefill.cuh` adds for an 8-bit cache. A tile lands in the last slice of its buffer, and is
// upcast row by row, in place.

constexpr int FILLERS = 3;  // The warps that do so.
constexpr int BUFFERS = 2 * STAGES;  // Keys', then values'. No more tiles than this are on the way.

__shared__ Barrier landed[BUFFERS];
__shared__ int buffers[BUFFERS];  // Where each of those tiles lands, or -1 after the last.

struct Arrivals {
  PipelineState pipe;

  INLINE Barrier& post(int buffer) {
    int own = pipe.stage;
    pipe.advance(BUFFERS);
    buffers[own] = buffer;
    return landed[own];
  }
  INLINE Barrier& announce(int kind, int stage) { return post(kind * STAGES + stage); }
  INLINE void close() { post(-1).arrive(); }
};

// A lane takes 8 features from each of RUN rows that lie 8 apart, and so are swizzled alike.
INLINE void upcast_tiles(char* memory, int filler) {
  constexpr int LANES = DIM / 8, RUN = 8, TOGETHER = 32 / LANES, APART = 8 * ROW_BYTES;
  int part = threadIdx.x % LANES, lane_row = threadIdx.x % 32 / LANES;
  for (PipelineState pipe;; pipe.advance(BUFFERS)) {
    landed[pipe.stage].wait(pipe.parity);
    int buffer = __shfl_sync(~0u, buffers[pipe.stage], 0);
    if (buffer < 0) return;
    NO_UNROLL for (int task = filler; task < KEYS / RUN / TOGETHER; task += FILLERS) {
      int run = task * TOGETHER + lane_row, row = run / 8 * 8 * RUN + run % 8;
      char* line = memory + KEYS_AT + buffer * TILE_BYTES + row * ROW_BYTES;
      char* from = line + (SLICES - 1) * KEYS * ROW_BYTES + (part / 2 ^ run % 8) * 16 + part % 2 * 8;
      char* to = line + part / 8 * KEYS * ROW_BYTES + (part % 8 ^ run % 8) * 16;
      uint2 bytes[RUN];
      UNROLL for (int i = 0; i < RUN; i++) bytes[i] = *(const uint2*)(from + i * APART);
      __syncwarp();
      UNROLL for (int i = 0; i < RUN; i++) {
        uint2 low = upcast(bytes[i].x), high = upcast(bytes[i].y);
        *(uint4*)(to + i * APART) = {low.x, low.y, high.x, high.y};
      }
    }
    fence_proxy_async_shared();
    __syncwarp();
    if (threadIdx.x % 32 == 0) full[buffer / STAGES][buffer % STAGES].arrive();
  }
}

// A warp's own 16 rows. Its warpgroup meets before the first matmul.
INLINE void convert_queries(char* tile, int warp, float scale) {
  UNROLL for (int i = 0; i < 4 * SLICES; i++) {
    uint4* rows = (uint4*)(tile + (i / 4 * QUERIES + warp * 16) * ROW_BYTES);
    uint4& x = rows[i % 4 * 32 + threadIdx.x % 32];
    x = {as_operand(x.x, scale), as_operand(x.y, scale), as_operand(x.z, scale),
         as_operand(x.w, scale)};
  }
  fence_proxy_async_shared();
}
