// The PTX that the kernels share. TYPE is "bf16" or "f16". A u32 address is in shared memory.

using u32 = unsigned;
using u64 = unsigned long long;
using Half = unsigned short;
struct alignas(64) TensorMap { u64 opaque[16]; };

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#ifndef OPERAND  // The type that the tensor cores take.
#define OPERAND TYPE
#endif

#include "wgmma.cuh"

constexpr bool IS_BF16 = TYPE[0] == 'b';

INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u32 pack_operand(float low, float high) {
  u32 pair;
  asm("cvt.rn." OPERAND "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float2 unpack(u32 pair) {
  float2 x;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32." TYPE " %0, a; cvt.f32." TYPE " %1, b; }"
      : "=f"(x.x), "=f"(x.y) : "r"(pair));
  return x;
}

// Shared memory.

INLINE u32 smem_addr(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

// What the launch asked for, aligned for swizzled tiles, which can take up to 1024 bytes of it.
INLINE char* tile_memory() {
  extern __shared__ char memory[];
  return memory + (-smem_addr(memory) & 1023);
}

// Four matrices of 8 rows by 4 words. Lane i gives the address of row i % 8 of matrix i / 8, and
// gets word i % 4 of row i / 4 of each. If TRANSPOSED, their 16-bit elements are transposed first.
template <bool TRANSPOSED = false> INLINE void ldmatrix(u32 (&words)[4], u32 row) {
#define LDMATRIX(how)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])     \
               : "r"(row) : "memory")
  if (TRANSPOSED) LDMATRIX(".trans");
  else LDMATRIX("");
}

// The reverse of `ldmatrix`.
template <bool TRANSPOSED = false> INLINE void stmatrix(u32 row, const u32 (&words)[4]) {
#define STMATRIX(how)                                                                    \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};" \
               :: "r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory")
  if (TRANSPOSED) STMATRIX(".trans");
  else STMATRIX("");
}

// Likewise for two matrices, whose rows' addresses the first 16 lanes give.
INLINE void stmatrix_transposed(u32 row, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               :: "r"(row), "r"(first), "r"(second) : "memory");
}

// In the background, from global memory.
template <int BYTES> INLINE void cp_async(u32 to, const void* from) {
  if (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(to), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                 :: "r"(to), "l"(from), "n"(BYTES) : "memory");
}

// Order among kernels, blocks and threads.

INLINE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

INLINE void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

INLINE void bar_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

INLINE u32 atomic_add_acq_rel(u32* counter, u32 value) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], %2;"
               : "=r"(old) : "l"(counter), "r"(value) : "memory");
  return old;
}

// Orders ordinary accesses with those of TMA and the tensor cores.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async;" ::: "memory"); }
INLINE void fence_proxy_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int COUNT> INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}

template <int COUNT> INLINE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

// An mbarrier. A phase ends when all arrivals, and all the bytes that they announced, have come.
struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(smem_addr(this)), "r"(arrivals));
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(smem_addr(this)) : "memory");
  }
  INLINE void arrive_remote(int rank) {
    asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [a]; }"
                 :: "r"(smem_addr(this)), "r"(rank) : "memory");
  }
  // Arrives once this thread's calls of `cp_async` have landed.
  INLINE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :: "r"(smem_addr(this)) : "memory");
  }
  INLINE void expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(smem_addr(this)), "r"(bytes) : "memory");
  }
  // The phase also waits for this thread's calls of `cp_async`, which count as no arrival.
  INLINE void expect_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];"
                 :: "r"(smem_addr(this)) : "memory");
  }
  // A new barrier counts as having ended a phase of parity 1.
  INLINE void wait(int parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 "@!p bra again; }" :: "r"(smem_addr(this)), "r"(parity) : "memory");
  }
};

INLINE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A place in a pipeline's ring of stages.
struct PipelineState {
  int stage = 0, parity = 0;

  INLINE void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// TMA, the tensor memory accelerator. What lies outside a tensor reads as zero.

INLINE u64 cache_policy(bool read_once) {
  u64 policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

INLINE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map));
}

#define TMA_LOAD(rank) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"

INLINE void tma_load(u32 to, const TensorMap& map, int row, int column, Barrier& full, u64 policy) {
  asm volatile(TMA_LOAD("2d") ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(smem_addr(&full)), "l"(policy)
               : "memory");
}

INLINE void tma_load(
    u32 to, const TensorMap& map, int plane, int row, int column, Barrier& full, u64 policy) {
  asm volatile(TMA_LOAD("3d") ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(plane), "r"(smem_addr(&full)),
                  "l"(policy) : "memory");
}

// Only into the L2 cache.
INLINE void tma_prefetch(const TensorMap& map, int plane, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :: "l"(&map), "r"(column), "r"(row), "r"(plane) : "memory");
}

// Into every block of the cluster.
template <int SIZE>
INLINE void tma_multicast(u32 to, const TensorMap& map, int row, int column, Barrier& full) {
  asm volatile(TMA_LOAD("2d") ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(smem_addr(&full)),
                  "h"(Half((1 << SIZE) - 1)) : "memory");
}

// Both addresses and the size are multiples of 16.
INLINE void bulk_load(u32 to, const void* from, int bytes, Barrier& full, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               :: "r"(to), "l"(from), "r"(bytes), "r"(smem_addr(&full)), "l"(policy) : "memory");
}

// What lies outside the tensor is left out.
INLINE void tma_store(const TensorMap& map, int row, int column, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               "cp.async.bulk.commit_group;"
               :: "l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
}

// Until all but the last PENDING of this thread's stores have read their shared memory.
template <int PENDING> INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
}

// wgmma. A tile has rows of 64 elements, swizzled as TMA leaves them.
// Of a [64, N] result, a thread's d[i] is row 16 * warp + lane / 4 + 8 * (i / 2 % 2) and column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2.

constexpr int ROW_BYTES = 128;

// `next_tile` is how far away the next 64 columns lie, for an operand stored as [16, N].
INLINE u64 smem_desc(u32 start, u32 next_tile = 16) {
  u32 low = (start & 0x3FFFF) >> 4 | next_tile >> 4 << 16;
  return u64(1 << 30 | 8 * ROW_BYTES >> 4) << 32 | low;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of `d` across this point.
template <int N> INLINE void fence_operands(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i]) :: "memory");
}

// The compiler knows that this is the same across a warp.
INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane of a warp. Unlike a test of the lane, it lets a copy compile to one instruction.
INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}
