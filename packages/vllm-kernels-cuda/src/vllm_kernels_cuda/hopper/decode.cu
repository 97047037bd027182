// Decode attention on a 16-bit cache. The warpgroup takes each page as a whole.

// A matmul reads 64 rows from each slice of the queries: on into the next slice, then into zeros.
constexpr int QUERY_ROWS = (TOKENS * HEADS / KV_HEADS + 7) / 8 * 8;
constexpr int PAGES_AT = (64 + QUERY_ROWS) * 128;

#include "decode.cuh"

__shared__ __align__(16) Half own[2][DIM];  // The new token's key and value.

// Where 8 features of a query lie in the swizzled tile.
INLINE char* query_part(char* tile, int row, int part) {
  return tile + (part / 8 * QUERY_ROWS + row) * ROW_BYTES + (part % 8 ^ row % 8) * 16;
}

// Puts the split's queries in their tile, and the new key and value in `own`.
INLINE void prepare(const Arguments& a, const Split& p, char* tile) {
  int slot = STORES ? a.slots[p.token] : 0;
  if (TOKENS > 1) {
    UNROLL for (int first = 0; first < Q_ROWS; first += 128 / LANES) {
      int row = first + threadIdx.x / LANES, part = threadIdx.x % LANES;
      u64 start = u64(p.token + row / GROUP) * QKV_WIDTH + (p.head * GROUP + row % GROUP) * DIM;
      if (row < p.tokens * GROUP)
        *(uint4*)query_part(tile, row, part) = __ldcg((const uint4*)(a.qkv + start) + part);
    }
  } else {
    read_token(a, p, [&](int row, int part, uint4 x) {
      if (row < GROUP) *(uint4*)query_part(tile, row, part) = x;
      else ((uint4*)own[row - GROUP])[part] = x, store_own(a, p, slot, row - GROUP, part, x);
    });
  }
  fence_proxy_async_shared();
  bar_sync(1, 128);
}

INLINE int query_row(int row) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row; }

// The softmax over the new token alone.
INLINE void start_from_own(Softmax<PAGE>& s, char* tile) {
  int pair = threadIdx.x % 4;
  UNROLL for (int row = 0; row < ROWS; row++) {
    float score = 0;
    UNROLL for (int j = 0; j < DIM / 8; j++) {
      float2 query = unpack(((u32*)query_part(tile, query_row(row), j))[pair]);
      float2 key = unpack(((u32*)own[0])[4 * j + pair]);
      float2 value = unpack(((u32*)own[1])[4 * j + pair]);
      score += query.x * key.x + query.y * key.y;
      s.out[4 * j + 2 * row] = value.x, s.out[4 * j + 2 * row + 1] = value.y;
    }
    s.row_max[row] = row_sum(score) * SCALE, s.total[row] = 0.25f;
  }
}

INLINE void epilogue(const Arguments& a, const Split& p, Softmax<PAGE>& s) {
  int count = p.last - p.first, pair = threadIdx.x % 4;
  UNROLL for (int row = 0; row < ROWS; row++) {
    float total = row_sum(s.total[row]), scale = total ? 1 / total : 0;  // It may see no key.
    int q_row = query_row(row);
    if (q_row >= p.tokens * GROUP) continue;
    float* part = partial(a, blockIdx.x, p.first == 0, q_row);
    UNROLL for (int j = 0; j < DIM / 8; j++) {
      float2 x = {s.out[4 * j + 2 * row] * scale, s.out[4 * j + 2 * row + 1] * scale};
      if (count == p.pages) ((u32*)result(a, p, q_row))[4 * j + pair] = pack(x.x, x.y);
      else ((float2*)part)[4 * j + pair] = x;
    }
    if (count < p.pages) part[DIM] = s.row_max[row] + log2f(total);
  }
  merge_if_last(a, p);
}

INLINE void attend(const Arguments& a, char* memory) {
  for (int i = threadIdx.x; i < PAGES_AT / 16; i += 128) ((uint4*)memory)[i] = {};
  for (int i = threadIdx.x; i < gridDim.x; i += 128) starts[i] = a.bounds[i].x;
  bar_sync(1, 128);
  Softmax<PAGE> s;
  PipelineState pipe;
  Split p(a);
  bool more = p.read(a);
  if (more) prefetch_constants(a, p);
  pdl_wait();
  for (; more; p.advance(), more = p.read(a)) {
    prepare(a, p, memory);
    s.reset();
    if (TOKENS == 1 && p.last == p.pages) start_from_own(s, memory);
    int count = __shfl_sync(~0u, p.last - p.first, 0);
    NO_UNROLL for (int i = 0; i < count; i++, pipe.advance(STAGES)) {
      u32 keys = smem_addr(memory) + PAGES_AT + pipe.stage * 2 * TILE_BYTES;
      full[pipe.stage].wait(pipe.parity);
      s.issue_qk<QUERY_ROWS>(smem_addr(memory), keys);
      wgmma_wait<0>();
      fence_operands(s.scores);
      int earliest = p.position - (TOKENS > 1 ? p.tokens : 0);  // The first token's position.
      if ((p.first + i + 1) * PAGE > earliest)
        s.mask(p.first + i, p.position, earliest + token_of(query_row(0)),
               earliest + token_of(query_row(1)));
      s.exponentiate<ROWS>();
      s.rescale_and_pack<ROWS>();
      s.issue_pv(keys + TILE_BYTES);
      wgmma_wait<0>();
      fence_operands(s.out);
      if (threadIdx.x % 32 == 0) empty[pipe.stage].arrive();
    }
    epilogue(a, p, s);
  }
}
