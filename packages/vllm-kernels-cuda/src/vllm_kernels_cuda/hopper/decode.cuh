// Decode attention, split along the keys so that it runs at the memory's speed for any lengths.
//
// The step's cached pages are numbered by request, then KV head, then position, and each block
// streams a run of them. Where a head's pages span blocks, the last to finish merges them.
// If STORES, the kernel also normalizes and rotates the new token, and writes it to the cache.
// With TOKENS above 1, a request brings up to that many draft tokens, all in the cache already, and
// its keys are read once for all of them. Its position is then the one after the last. If INVARIANT
// a lone token is in the cache too, and no head's pages span blocks.
//
// A file that includes this one defines `attend`, and PAGES_AT: the bytes that it keeps for itself.

#include "attention.cuh"

struct Arguments {
  TensorMap cache;
  const Half* qkv;
  char* cache_data;
  const float* rope;
  const Half *q_norm, *k_norm;
  const float* scales;  // Of an 8-bit cache's keys and values.
  const float* sinks;
  const int *rope_rows, *slots, *table;
  const int4* requests;  // (token + (tokens << 16), row, position, number of its first page)
  const int2* bounds;  // Each block's first page and its request, and then the end.
  float* partials;
  u32* counters;
  Half* out;
  int table_columns;
};

constexpr int TILE_BYTES = PAGE * LOADED_SLICES * ROW_BYTES;
constexpr int STAGE_TILES = DIM > 128 ? 1 : 2;  // A page's keys and values, or one of the two.
constexpr int STAGE_BYTES = STAGE_TILES * TILE_BYTES;
constexpr int STAGES = (SHARED_BYTES - 1024 - PAGES_AT) / STAGE_BYTES;
constexpr int Q_ROWS = TOKENS * GROUP;  // The queries that share a KV head.
constexpr int ROWS = Q_ROWS > 8 && DIM <= 128 ? 2 : 1;  // Of a thread's two, those with a query.
constexpr bool IN_CACHE = TOKENS > 1 || INVARIANT;  // The step's own keys and values.
constexpr int PARTIAL = DIM + 4;  // A result, and its log-sum-exp.

__shared__ Barrier full[STAGES], empty[STAGES];
__shared__ int starts[BLOCKS], merges;

// The pages from `first` to `last` of one KV head of one request. Those `skipped` have no number.
struct Split {
  int number, stop, request;
  int token, tokens, row, position, skipped, pages, head, first, last;

  INLINE Split(const Arguments& a) {
    int2 bound = a.bounds[blockIdx.x];
    number = bound.x, request = bound.y, stop = a.bounds[blockIdx.x + 1].x;
  }
  INLINE bool read(const Arguments& a) {
    if (__all_sync(~0u, number >= stop)) return false;
    int4 record = a.requests[request];
    token = TOKENS > 1 ? record.x & 0xFFFF : record.x, tokens = TOKENS > 1 ? record.x >> 16 : 1;
    row = record.y, position = record.z;
    skipped = first_visible(earliest()) / PAGE;
    pages = max((position + PAGE - 1) / PAGE - skipped, 1);
    head = (number - record.w) / pages, first = (number - record.w) % pages;
    last = min(pages, first + stop - number);
    return true;
  }
  INLINE int earliest() const { return position - (IN_CACHE ? tokens : 0); }  // Of its tokens.
  INLINE void advance() { number += last - first, request += head == KV_HEADS - 1; }
};

INLINE void load(const Arguments& a, u32 tiles) {
  if (!DECODE_ONLY) pdl_wait();  // Else only a head's last page may change in this step.
  u64 policy = cache_policy(true);
  int lane = threadIdx.x % 32;
  PipelineState pipe;
  for (Split p(a); p.read(a); p.advance())
    NO_UNROLL for (int page = p.first, blocks; page < p.last; page++) {
      int place = (page - p.first) % 32;
      if (!place)
        blocks = a.table[u64(p.row) * a.table_columns + p.skipped + min(page + lane, p.last - 1)];
      int plane = (__shfl_sync(~0u, blocks, place) * KV_HEADS + p.head) * 2;
      if (INVARIANT && page == p.pages - 1) pdl_wait();
      UNROLL for (int kind = 0; kind < 2; kind += STAGE_TILES, pipe.advance(STAGES)) {
        if (!elect_one()) continue;
        empty[pipe.stage].wait(pipe.parity ^ 1);
        full[pipe.stage].expect_tx(STAGE_BYTES);
        UNROLL for (int i = 0; i < STAGE_TILES; i++)
          load_page<PAGE>(tiles + pipe.stage * STAGE_BYTES + i * TILE_BYTES, a.cache,
                          plane + kind + i, page_shift(p.skipped + page, p.position),
                          full[pipe.stage], policy);
      }
    }
}

constexpr int LANES = DIM / 8;  // That share a head while it is prepared, with 8 features each.

// Of a query or a key. If VALUE_NORM, a value gets the norm alone, with no gains.
INLINE uint4 normalize_and_rotate(uint4 raw, bool is_value, const Half* norm, const float* angles) {
  int part = threadIdx.x % LANES;
  float2 x[] = {unpack(raw.x), unpack(raw.y), unpack(raw.z), unpack(raw.w)};
  if (NORMED) {
    uint4 gammas = ((const uint4*)norm)[part];
    float2 gamma[] = {unpack(gammas.x), unpack(gammas.y), unpack(gammas.z), unpack(gammas.w)};
    float squares = 0;
    UNROLL for (float2 pair : x) squares += pair.x * pair.x + pair.y * pair.y;
    UNROLL for (int i = 1; i < LANES; i *= 2) squares += __shfl_xor_sync(~0u, squares, i);
    float scale = rsqrtf(squares / DIM + EPS);
    UNROLL for (int i = 0; i < 4; i++) {
      if (VALUE_NORM && is_value) gamma[i] = {1, 1};
      x[i].x *= scale * gamma[i].x, x[i].y *= scale * gamma[i].y;
    }
  }
#if ROTARY
  constexpr int HALF = ROTARY / 16;  // In parts.
  const float2* cosines = (const float2*)angles + part % HALF * 4;
  float sign = part < HALF ? -1 : 1;
  int partner = (part + HALF) % (2 * HALF);
  UNROLL for (int i = 0; i < 4; i++) {
    float2 cos = cosines[i], sin = cosines[ROTARY / 4 + i];
    if ((ROTARY < DIM && part >= 2 * HALF) || (VALUE_NORM && is_value)) cos = {1, 1}, sin = {};
    x[i].x = x[i].x * cos.x + __shfl_sync(~0u, x[i].x, partner, LANES) * sign * sin.x;
    x[i].y = x[i].y * cos.y + __shfl_sync(~0u, x[i].y, partner, LANES) * sign * sin.y;
  }
#endif
  return {pack(x[0].x, x[0].y), pack(x[1].x, x[1].y), pack(x[2].x, x[2].y), pack(x[3].x, x[3].y)};
}

INLINE const float* angles_of(const Arguments& a, const Split& p) {
  return a.rope + u64(ROPE_ROWS ? a.rope_rows[p.token] : p.position) * ROTARY;
}

// Calls `keep(row, part, x)` with each 8 features of the split's queries, and then of the new key
// and value, whose rows are GROUP and GROUP + 1.
template <class Keep> INLINE void read_token(const Arguments& a, const Split& p, Keep keep) {
  int part = threadIdx.x % LANES;
  UNROLL for (int first = 0; first < GROUP + 2; first += 128 / LANES) {
    int row = first + threadIdx.x / LANES, kind = min(row - GROUP, 1);  // A query's is negative.
    int head = kind < 0 ? p.head * GROUP + row : HEADS + kind * KV_HEADS + p.head;
    uint4 x = __ldcg((const uint4*)(a.qkv + u64(p.token) * QKV_WIDTH + head * DIM) + part);
    if (STORES || VALUE_NORM) {  // Else the kernel that stored them left them ready.
      const Half* norm = kind < 0 ? a.q_norm : a.k_norm;
      uint4 ready = normalize_and_rotate(x, kind == 1, norm, angles_of(a, p));
      if (kind < 1 ? STORES : VALUE_NORM) x = ready;
    }
    if (row < GROUP + 2) keep(row, part, x);
  }
}

// Writes 8 features of the new key (kind 0) or value to the cache, if that falls to this split.
template <class Part>
INLINE void store_own(const Arguments& a, const Split& p, int slot, int kind, int part, Part x) {
  u64 plane = (u64(slot / PAGE) * KV_HEADS + p.head) * 2 + kind;
  if (STORES && p.last == p.pages)
    ((Part*)a.cache_data)[(plane * PAGE + slot % PAGE) * LANES + part] = x;
}

// A block has at most two partial results: one that it goes on with, and one that it begins.
INLINE float* partial(const Arguments& a, int block, bool begins, int q_row) {
  return a.partials + ((2 * block + begins) * Q_ROWS + q_row) * PARTIAL;
}

// Which of a request's tokens a query belongs to.
INLINE int token_of(int q_row) { return TOKENS > 1 ? q_row / GROUP : 0; }

INLINE Half* result(const Arguments& a, const Split& p, int q_row) {
  int token = token_of(q_row);
  return a.out + (u64(p.token + token) * HEADS + (p.head - token) * GROUP + q_row) * DIM;
}

INLINE void merge(const Arguments& a, const Split& p) {
  int begin = p.number - p.first, first = blockIdx.x, last = first;
  while (starts[first] > begin) first--;
  while (last + 1 < gridDim.x && starts[last + 1] < begin + p.pages) last++;
  for (int i = threadIdx.x; i < p.tokens * GROUP * DIM / 4; i += 128) {
    float4 sum = {};
    float row_max = INITIAL_MAX, total = 0;
    for (int block = first; block <= last; block += 8) {
      float4 x[8];
      float lses[8];
      UNROLL for (int j = 0; j < 8; j++) {
        const float* from = partial(a, min(block + j, last), block + j == first, i / (DIM / 4));
        x[j] = __ldcg((const float4*)from + i % (DIM / 4)), lses[j] = __ldcg(from + DIM);
      }
      UNROLL for (int j = 0; j < 8; j++) {
        float top = fmaxf(row_max, lses[j]), rescale = exp2f(row_max - top);
        float weight = block + j <= last ? exp2f(lses[j] - top) : 0;
        sum = {sum.x * rescale + x[j].x * weight, sum.y * rescale + x[j].y * weight,
               sum.z * rescale + x[j].z * weight, sum.w * rescale + x[j].w * weight};
        row_max = top, total = total * rescale + weight;
      }
    }
    ((uint2*)result(a, p, i / (DIM / 4)))[i % (DIM / 4)] = {
        pack(sum.x / total, sum.y / total), pack(sum.z / total, sum.w / total)};
  }
}

// Once the split's result is written: in place if it has all of its head's pages, or as a partial.
INLINE void merge_if_last(const Arguments& a, const Split& p) {
  int count = p.last - p.first;
  bar_sync(1, 128);
  if (count == p.pages) return;
  if (threadIdx.x == 0) {
    u32* counter = a.counters + p.request * KV_HEADS + p.head;
    merges = atomic_add_acq_rel(counter, count) + count == p.pages;
    if (merges) *counter = 0;
  }
  bar_sync(1, 128);
  if (merges) merge(a, p);
}

// What `read_token` needs that no kernel before this one writes.
INLINE void prefetch_constants(const Arguments& a, const Split& p) {
  auto touch = [](const void* line) { asm volatile("prefetch.global.L1 [%0];" :: "l"(line)); };
  if (STORES) touch(a.slots + p.token);
  if (ROTARY) touch(angles_of(a, p) + min(2 * threadIdx.x, ROTARY - 1u));
  if (NORMED) touch(a.q_norm + 2 * threadIdx.x % DIM), touch(a.k_norm + 2 * threadIdx.x % DIM);
  if (SINKS) touch(a.sinks + p.head * GROUP);
}

INLINE void attend(const Arguments& a, char* memory);

extern "C" __global__ void __launch_bounds__(160, PER_SM)
NAME(const __grid_constant__ Arguments a) {
  if (threadIdx.x == 128) prefetch(a.cache);
  if (threadIdx.x < STAGES) full[threadIdx.x].init(1), empty[threadIdx.x].init(4);
  fence_barrier_init();
  __syncthreads();
  pdl_launch_dependents();
  if (warp_index() == 4) load(a, smem_addr(tile_memory()) + PAGES_AT);
  else attend(a, tile_memory());
}
