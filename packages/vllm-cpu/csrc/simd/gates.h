// Gates on one token's features.
#pragma once

#include "functions.h"

namespace vllm::ISA {

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

template <class T>
void multiply(const void* x, const void* factors, void* out, Size size, bool shared, bool squash) {
  auto factor = [&](Size i, Size count) {
    const Floats values = load(static_cast<const T*>(factors) + i, count);
    return squash ? sigmoid(values) : values;
  };
  const Floats only = splat(factor(0, 1)[0]);
  for (Size i = 0; i < size; i += kLanes) {
    const Floats values = load(static_cast<const T*>(x) + i, size - i);
    store(static_cast<T*>(out) + i, values * (shared ? only : factor(i, size - i)), size - i);
  }
}

// One group of a gated RMSNorm.
template <class From, class T>
INLINE void normalize_gated(const From* x, const T* gate, const T* weight, T* out, Size size,
                            float eps, bool gate_first) {
  auto factor = [&](Size i) { return activated(load(gate + i, size - i), Activation::silu); };
  Floats squares = {};
  for (Size i = 0; i < size; i += kLanes) {
    const Floats y = gate_first ? load(x + i, size - i) * factor(i) : load(x + i, size - i);
    squares = fma(y, y, squares);
  }
  const float inverse_rms = 1 / __builtin_sqrtf(sum(squares) / size + eps);
  for (Size i = 0; i < size; i += kLanes) {
    const Floats y = load(x + i, size - i) * factor(i) * inverse_rms;
    store(out + i, y * load(weight + i, size - i), size - i);
  }
}

template <class T>
void gated_norm(const void* x, const void* gate, const void* weight, void* out, Size size,
                float eps, bool gate_first) {
  normalize_gated(static_cast<const T*>(x), static_cast<const T*>(gate),
                  static_cast<const T*>(weight), static_cast<T*>(out), size, eps, gate_first);
}

}  // namespace vllm::ISA
