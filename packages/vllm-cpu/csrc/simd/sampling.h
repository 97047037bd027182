// Ops on one row of logits. None sorts.
#pragma once

#include "functions.h"

namespace vllm::ISA {

// Minus infinity past the row's end.
template <class T>
INLINE Floats logits_at(const void* logits, Size i, Size size) {
  Floats x = load(static_cast<const T*>(logits) + i, size - i);
  return indices(i) < std::int32_t(size) ? x : splat(-kInfinity);
}

template <class T>
INLINE float max_logit(const void* logits, Size size) {
  Floats top = splat(-kInfinity);
  for (Size i = 0; i < size; i += kLanes) top = vmax(top, logits_at<T>(logits, i, size));
  return reduce_max(top);
}

INLINE Words scramble(Words x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// The same noise as SampleOp's reference.
INLINE Floats gumbel(Ints tokens, std::uint32_t first_key, std::uint32_t second_key) {
  Ints bits = (Ints)(scramble(scramble((Words)tokens + first_key) ^ second_key) & 0x7FFFFFFF);
  Floats uniform = (__builtin_convertvector(bits, Floats) + 0.5f) * 0x1p-31f;
  return -log(-log1p(-vmin(uniform, splat(1 - 0x1p-24f))));
}

template <class T>
Sampled sample(const void* logits, Size size, float temperature, float least,
            const std::int32_t* keys) {
  Floats best = splat(-kInfinity);
  Ints tokens = {}, finite = Ints{} - 1;
  for (Size i = 0; i < size; i += kLanes) {
    Floats x = logits_at<T>(logits, i, size);
    finite &= x < kInfinity;
    x = x >= least ? x : splat(-kInfinity);
    if (temperature > 0) x = x / temperature + gumbel(indices(i), keys[0], keys[1]);
    tokens = x > best ? indices(i) : tokens;
    best = vmax(best, x);
  }
  const float top = reduce_max(best);
  tokens = best == top ? tokens : Ints{} + INT32_MAX;
  const std::int32_t token = fold(tokens, [](Ints a, Ints b) { return a < b ? a : b; })[0];
  if (sum(finite) != -kLanes) return {token, Fault::not_finite};
  return {token, top == -kInfinity ? Fault::no_token_left : Fault::none};
}

// The greatest float in [low, high] that is `enough`, by bisecting its bits. `low` must be.
template <class Enough>
INLINE float greatest_that(float low, float high, Enough enough) {
  auto flip = [](std::int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };
  auto number = [&](Size rank) { return __builtin_bit_cast(float, flip(rank)); };
  Size from = flip(__builtin_bit_cast(std::int32_t, low));
  Size to = flip(__builtin_bit_cast(std::int32_t, high));
  while (from < to) {
    const Size middle = from + (to - from + 1) / 2;
    if (enough(number(middle))) from = middle; else to = middle - 1;
  }
  return number(from);
}

template <class T>
float cutoff(const void* logits, Size size, const Filter& filter, float* scratch) {
  const float top = max_logit<T>(logits, size);
  if (top == kInfinity || top == -kInfinity) return top;
  float *values = scratch, *weights = scratch + ceil_div(size, kLanes) * kLanes;
  for (Size i = 0; i < size; i += kLanes) store(values + i, logits_at<T>(logits, i, size));

  float least = -kInfinity;
  if (filter.top_k > 0 && filter.top_k < size) {
    least = greatest_that(least, top, [&](float bar) {
      Ints count = {};
      for (Size i = 0; i < size; i += kLanes) count -= load(values + i) >= bar;
      return sum(count) >= filter.top_k;
    });
  }

  const float temperature = filter.temperature > 0 ? filter.temperature : 1;
  Floats lowest = splat(top);
  for (Size i = 0; i < size; i += kLanes) {
    Floats x = load(values + i), weight = exp((x - top) / temperature);
    Ints kept = (x >= least) & (weight >= filter.min_p) & (indices(i) < std::int32_t(size));
    store(weights + i, kept ? weight : Floats{});
    lowest = kept ? vmin(lowest, x) : lowest;
  }
  least = -reduce_max(-lowest);
  if (filter.top_p >= 1) return least;

  auto mass = [&](float bar) {
    Floats total = {};
    for (Size i = 0; i < size; i += kLanes) {
      total += load(values + i) >= bar ? load(weights + i) : Floats{};
    }
    return sum(total);
  };
  const float wanted = filter.top_p * mass(least);
  return greatest_that(least, top, [&](float bar) { return mass(bar) >= wanted; });
}

template <class T>
float log_sum_exp(const void* logits, Size size) {
  const float top = max_logit<T>(logits, size);
  if (top == kInfinity || top == -kInfinity) return top;
  Floats total = {};
  for (Size i = 0; i < size; i += kLanes) total += exp(logits_at<T>(logits, i, size) - top);
  return top + __builtin_logf(sum(total));
}

template <class T>
std::int32_t rank(const void* logits, Size size, Size token) {
  const float own = load(static_cast<const T*>(logits) + token, 1)[0];
  Ints above = {};
  for (Size i = 0; i < size; i += kLanes) above -= logits_at<T>(logits, i, size) > own;
  return 1 + sum(above);
}

}  // namespace vllm::ISA
