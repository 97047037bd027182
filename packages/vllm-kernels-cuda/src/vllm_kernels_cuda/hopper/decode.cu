// Decode attention on a 16-bit cache. The warpgroup takes each page as a whole.
//
// The results of a wide head would take too many registers, so they are folded: each warp has just
// eight queries, and its other eight rows hold the second halves of their results.

constexpr bool FOLDED = DIM > 128;
constexpr int WARP_QUERIES = FOLDED ? 8 : 16, LAST_QUERY = TOKENS * HEADS / KV_HEADS - 1;

// A matmul reads 64 rows from each slice of the queries: on into the next slice, then into zeros.
constexpr int QUERY_ROWS = LAST_QUERY / 8 * (FOLDED ? 16 : 8) + 8;
constexpr int PAGES_AT = (64 + (FOLDED ? DIM / 64 - 1 : 1) * QUERY_ROWS) * 128;

#include "decode.cuh"

__shared__ __align__(16) Half own[2][DIM];  // The new token's key and value.

// Where 8 features of a query lie in the swizzled tile.
INLINE char* query_part(char* tile, int q_row, int part) {
  int row = q_row / WARP_QUERIES * 16 + q_row % WARP_QUERIES;
  return tile + (part / 8 * QUERY_ROWS + row) * ROW_BYTES + (part % 8 ^ row % 8) * 16;
}

// Puts the split's queries in their tile, and the new key and value in `own`.
INLINE void prepare(const Arguments& a, const Split& p, char* tile) {
  int slot = STORES ? a.slots[p.token] : 0;
  if (IN_CACHE) {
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

INLINE int query_row(int row) {
  return threadIdx.x / 32 * WARP_QUERIES + threadIdx.x % 32 / 4 + 8 * row;
}

struct PageSoftmax : Softmax<PAGE, FOLDED ? DIM / 2 : DIM> {
  // This thread's two of the 8 features from `8 * part` on.
  INLINE float* pair(int row, int part) {
    return out + (FOLDED ? part % (LANES / 2) * 4 + part / (LANES / 2) * 2 : 4 * part + 2 * row);
  }

  template <class Wait> INLINE void add_values(Wait values) {
    if (FOLDED) UNROLL for (int i = 0; i < DIM / 8; i++) out[i / 2 * 4 + 2 + i % 2] *= rescale[0];
    rescale_and_pack<ROWS>();
    u32 start = values(), lowered[PAGE / 16][4] = {};
    if (FOLDED)
      UNROLL for (int i = 0; i < PAGE / 4; i++) {
        if (i % 2) lowered[i / 4][i % 4] = weights[i / 4][i % 4 - 1];
        asm volatile("" : "+r"(lowered[i / 4][i % 4]));
      }
    issue_pv(start);
    if (FOLDED) {
      u64 right = smem_desc(start + TILE_BYTES / 2, PAGE * ROW_BYTES);
      UNROLL for (int k = 0; k < PAGE / 16; k++)
        wgmma_trans_b(out, lowered[k], right + k * ROW_BYTES, 1);
      wgmma_commit();
    }
    wgmma_wait<0>();
    fence_operands(out);
  }
};

// The softmax over the new token alone, and any sink.
INLINE void start_from_own(PageSoftmax& s, char* tile) {
  int pair = threadIdx.x % 4;
  UNROLL for (int row = 0; row < ROWS; row++) {
    float score = 0;
    UNROLL for (int j = 0; j < DIM / 8; j++) {
      float2 query = unpack(((u32*)query_part(tile, query_row(row), j))[pair]);
      float2 key = unpack(((u32*)own[0])[4 * j + pair]);
      float2 value = unpack(((u32*)own[1])[4 * j + pair]);
      score += query.x * key.x + query.y * key.y;
      s.pair(row, j)[0] = value.x, s.pair(row, j)[1] = value.y;
    }
    score = row_sum(score) * SCALE;
    float top = SINKS ? fmaxf(score, s.row_max[row]) : score;
    float own_weight = SINKS ? exp2f(score - top) : 1;
    s.total[row] = 0.25f * (own_weight + (SINKS ? exp2f(s.row_max[row] - top) : 0));
    s.row_max[row] = top;
    UNROLL for (int i = 0; i < DIM / 4; i++) s.pair(row, i / 2)[i % 2] *= own_weight;
  }
}

INLINE void epilogue(const Arguments& a, const Split& p, PageSoftmax& s) {
  int count = p.last - p.first, pair = threadIdx.x % 4;
  UNROLL for (int row = 0; row < ROWS; row++) {
    float total = row_sum(s.total[row]), scale = total ? 1 / total : 0;  // It may see no key.
    int q_row = query_row(row);
    if (q_row >= p.tokens * GROUP) continue;
    float* part = partial(a, blockIdx.x, p.first == 0, q_row);
    UNROLL for (int j = 0; j < DIM / 8; j++) {
      float2 x = {s.pair(row, j)[0] * scale, s.pair(row, j)[1] * scale};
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
  PageSoftmax s;
  PipelineState pipe;
  auto arrived = [&] {
    full[pipe.stage].wait(pipe.parity);
    return smem_addr(memory) + PAGES_AT + pipe.stage * STAGE_BYTES;
  };
  auto release = [&] {
    if (threadIdx.x % 32 == 0) empty[pipe.stage].arrive();
    pipe.advance(STAGES);
  };
  Split p(a);
  bool more = p.read(a);
  if (more) prefetch_constants(a, p);
  pdl_wait();
  for (; more; p.advance(), more = p.read(a)) {
    prepare(a, p, memory);
    s.reset();
    if (SINKS && p.last == p.pages)
      UNROLL for (int row = 0; row < ROWS; row++)
        s.add_sink(row, a.sinks[p.head * GROUP + query_row(row) % GROUP]);
    if (!IN_CACHE && p.last == p.pages) start_from_own(s, memory);
    int count = __shfl_sync(~0u, p.last - p.first, 0);
    NO_UNROLL for (int i = 0; i < count; i++) {
      u32 keys = arrived();
      s.issue_qk<QUERY_ROWS>(smem_addr(memory), keys);
      wgmma_wait<0>();
      fence_operands(s.scores);
      if (STAGE_TILES == 1) release();
      int page = p.skipped + p.first + i, earliest = p.earliest();
      if ((page + 1) * PAGE > earliest || (WINDOW && page * PAGE < first_visible(p.position)))
        s.mask(page, p.position, earliest + token_of(query_row(0)),
               earliest + token_of(query_row(1)));
      s.exponentiate<ROWS>();
      s.add_values([&] { return STAGE_TILES == 1 ? arrived() : keys + TILE_BYTES; });
      release();
    }
    epilogue(a, p, s);
  }
}
