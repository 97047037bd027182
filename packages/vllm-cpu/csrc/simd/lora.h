// Matmuls with LoRA's A and B, which are small and change too often to be packed.
#pragma once

#include "vector.h"

namespace vllm::ISA {

// Lane `i` of the result is the sum of `x[i]`'s lanes. Each round halves the count of vectors.
INLINE Floats sum_each(Floats (&x)[kLanes]) {
  UNROLL for (int half = kLanes / 2; half; half /= 2) {
    const Ints low = (indices(0) & half) == 0;
    UNROLL for (int i = 0; i < half; i++) {
      x[i] = (low ? x[i] : x[i + half]) + swapped(low ? x[i + half] : x[i], half);
    }
  }
  return x[0];
}

template <class T>
void lora_matmul(const LoraMatrix& matrix, GatheredRows x, GatheredRows out, Size rows) {
  const Size inputs = matrix.inputs, outputs = matrix.outputs;
  for (Size first = 0; first < outputs; first += kLanes) {
    const T* weights[kLanes];  // Lanes past the last output repeat it.
    UNROLL for (int i = 0; i < kLanes; i++) {
      weights[i] = static_cast<const T*>(matrix.data) + min(first + i, outputs - 1) * matrix.stride;
    }
    for (Size row = 0; row < rows; row++) {
      const T* from = static_cast<const T*>(x.data) + x.picks[row] * x.stride;
      Floats sums[kLanes] = {};
      auto step = [&](Size at, Size count) __attribute__((always_inline)) {
        const Floats operand = load(from + at, count);
        UNROLL for (int i = 0; i < kLanes; i++) {
          sums[i] = fma(load(weights[i] + at, count), operand, sums[i]);
        }
      };
      Size at = 0;
      for (; at + kLanes <= inputs; at += kLanes) step(at, kLanes);
      if (at < inputs) step(at, inputs - at);
      T* to = static_cast<T*>(out.data) + out.picks[row] * out.stride + first;
      store(to, load(to, outputs - first) + sum_each(sums), outputs - first);
    }
  }
}

}  // namespace vllm::ISA
