// Elementary functions and activations, to about one part in a million.
#pragma once

#include "vector.h"

namespace vllm::ISA {

// The highest power comes first.
template <int N>
INLINE Floats polynomial(Floats x, const float (&coefficients)[N]) {
  Floats y = splat(coefficients[0]);
  UNROLL for (int i = 1; i < N; i++) y = fma(y, x, splat(coefficients[i]));
  return y;
}

constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// Exactly 1 at 0, and 0 below -87. It levels off at 88.
INLINE Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  x = vmin(x, splat(88));
  Floats shifted = fma(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  Floats rest = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Floats y = polynomial(rest, {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f});
  return x < -87.f ? Floats{} : y * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats tanh(Floats x) { return 1.f - 2.f / (exp(x + x) + 1.f); }

// Of positive, normal numbers.
INLINE Floats log(Floats x) {
  Ints exponent = ((Ints)x - 0x3F3504F3) >> 23;  // Leaves a mantissa around 1, from sqrt(1/2) on.
  Floats mantissa = (Floats)((Words)x - ((Words)exponent << 23));
  Floats s = (mantissa - 1.f) / (mantissa + 1.f), n = __builtin_convertvector(exponent, Floats);
  Floats y = s * polynomial(s * s, {2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2.f});
  return fma(n, splat(kLn2High), fma(n, splat(kLn2Low), y));
}

// Dividing by what was really added to 1 undoes the rounding of that sum.
INLINE Floats log1p(Floats x) {
  Floats total = x + 1.f;
  return total == 1.f ? x : log(total) * (x / (total - 1.f));
}

// The normal distribution's, by Abramowitz and Stegun's formula 26.2.17.
INLINE Floats normal_cdf(Floats x) {
  Floats t = 1.f / fma(vmax(x, -x), splat(0.2316419f), splat(1));
  Floats series =
      polynomial(t, {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0.f});
  Floats tail = 0.39894228f * exp(-0.5f * x * x) * series;
  return x < 0.f ? tail : 1.f - tail;
}

constexpr float kSwigluLimit = 7;

INLINE Floats activated(Floats x, Activation kind) {
  switch (kind) {
    case Activation::silu: return x / (1.f + exp(-x));
    case Activation::relu: return vmax(x, Floats{});
    case Activation::gelu: return x * normal_cdf(x);
    case Activation::gelu_tanh:
      return x / (1.f + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
    case Activation::relu2: return vmax(x, Floats{}) * vmax(x, Floats{});
    case Activation::clamped_swiglu: x = vmin(x, splat(kSwigluLimit)); [[fallthrough]];
    case Activation::quick_gelu: return x / (1.f + exp(-1.702f * x));
    case Activation::none: break;
  }
  return x;
}

// What a gated activation multiplies the activated gate by.
INLINE Floats multiplier(Floats up, Activation kind) {
  if (kind != Activation::clamped_swiglu) return up;
  return vmin(vmax(up, splat(-kSwigluLimit)), splat(kSwigluLimit)) + 1.f;
}

}  // namespace vllm::ISA
