// Top-k, min-p and top-p for a few rows of logits. A cluster holds a row in its registers, and
// finds each threshold bit by bit, in the same time whatever the distribution is.

#include "ptx.cuh"

struct Arguments {
  const void* logits;
  const float* temperatures;
  const int* top_ks;
  const float *top_ps, *min_ps;
  float* out;
  int mantissa_bits;  // Of the logits' type: 7, 10 or 23.
};

constexpr int BLOCKS = 8, THREADS = 512, WARPS = BLOCKS * THREADS / 32;
constexpr int EACH = (VOCAB + BLOCKS * THREADS - 1) / (BLOCKS * THREADS);
constexpr u32 SIGN = 1u << 31;

// Keys are in the order of their floats.
INLINE u32 key_of(float x) { return __float_as_uint(x) ^ (__float_as_int(x) >> 31 | SIGN); }
INLINE float float_of(u32 key) { return __uint_as_float(key & SIGN ? key ^ SIGN : ~key); }

// Gives every thread of the cluster the same result.
struct Reducer {
  int buffer = 0;

  template <class Join> INLINE float operator()(float x, Join join) {
    __shared__ __align__(16) float parts[2][WARPS];
    int lane = threadIdx.x % 32;
    UNROLL for (int i = 1; i < 32; i *= 2) x = join(x, __shfl_xor_sync(~0u, x, i));
    u32 own = smem_addr(parts[buffer] + (blockIdx.x * THREADS + threadIdx.x) / 32);
    if (lane < BLOCKS)
      asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1;"
                   "st.shared::cluster.f32 [a], %2; }" :: "r"(own), "r"(lane), "f"(x) : "memory");
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    float4 four = ((float4*)parts[buffer])[lane];
    x = join(join(four.x, four.y), join(four.z, four.w));
    UNROLL for (int i = 1; i < 32; i *= 2) x = join(x, __shfl_xor_sync(~0u, x, i));
    buffer ^= 1;
    return x;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(BLOCKS, 1, 1)
cutoff(const __grid_constant__ Arguments a) {
  cluster_arrive(), cluster_wait();  // Each block's shared memory exists.
  pdl_launch_dependents();
  pdl_wait();
  int row = blockIdx.y, first = blockIdx.x * THREADS + threadIdx.x;
  float weights[EACH], lowest = __int_as_float(0xFF800000), row_max = lowest;
  auto place = [&](int i) {
    return u64(row) * VOCAB + min(first + i * BLOCKS * THREADS, VOCAB - 1);
  };
  if (a.mantissa_bits == 23) {
    UNROLL for (int i = 0; i < EACH; i++) weights[i] = ((const float*)a.logits)[place(i)];
  } else {
    UNROLL for (int i = 0; i < EACH; i++) {
      Half x = ((const Half*)a.logits)[place(i)];
      asm("cvt.f32.f16 %0, %1;" : "=f"(weights[i]) : "h"(x));
      if (a.mantissa_bits == 7) weights[i] = __uint_as_float(x << 16);
    }
  }
  u32 keys[EACH], last_bit = 1 << 23 - a.mantissa_bits;
  UNROLL for (int i = 0; i < EACH; i++) {
    // NaN counts as minus infinity, and adding zero makes both zeros one value.
    float x = first + i * BLOCKS * THREADS < VOCAB ? fmaxf(weights[i], lowest) : lowest;
    keys[i] = key_of(__fadd_rn(x, 0)), row_max = fmaxf(row_max, x);
  }
  Reducer reduce;
  auto add = [](float x, float y) { return x + y; };
  auto total_from = [&](u32 least) {
    float sums[4] = {};
    UNROLL for (int i = 0; i < EACH; i++)
      if (keys[i] >= least) sums[i % 4] += weights[i];
    return reduce(sums[0] + sums[1] + (sums[2] + sums[3]), add);
  };
  // The highest logit, at and above which the weights reach `target`.
  auto search = [&](float target) {
    u32 found = 0;
    NO_UNROLL for (u32 bit = SIGN; bit >= last_bit; bit /= 2)
      if (total_from(found | bit) >= target) found |= bit;
    return float_of(found & SIGN ? found : found | last_bit - 1);
  };

  row_max = reduce(row_max, [](float x, float y) { return fmaxf(x, y); });
  float temperature = a.temperatures[row], top_p = a.top_ps[row];
  float scale = 1.44269504f / (temperature > 0 ? temperature : 1);
  float low = fmaxf(row_max + log2f(a.min_ps[row]) / scale, -3e38f);
  if (int top_k = a.top_ks[row]; top_k > 0 && top_k < VOCAB) {
    UNROLL for (float& weight : weights) weight = 1;
    low = fmaxf(low, search(top_k));
  }
  if (top_p < 1) {
    UNROLL for (int i = 0; i < EACH; i++) {
      float x = float_of(keys[i]);
      weights[i] = x >= low ? exp2f((x - row_max) * scale) : 0;
    }
    low = fmaxf(low, search(fmaxf(top_p * total_from(0), 1e-30f)));
  }
  if (first == 0) a.out[row] = fminf(low, row_max);
}
