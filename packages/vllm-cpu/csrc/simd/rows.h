// Ops on one token's features.
#pragma once

#include "functions.h"

namespace vllm::ISA {

template <class T>
void to_float(const void* from, float* to, Size count) {
  convert(static_cast<const T*>(from), to, count);
}

template <class T>
void from_float(const float* from, void* to, Size count) {
  convert(from, static_cast<T*>(to), count);
}

template <class T>
void scale(const void* x, float factor, void* out, Size count) {
  for (Size i = 0; i < count; i += kLanes) {
    Floats y = load(static_cast<const T*>(x) + i, count - i) * factor;
    store(static_cast<T*>(out) + i, y, count - i);
  }
}

template <class T>
void add_scaled(const void* x, float factor, float* total, Size count) {
  for (Size i = 0; i < count; i += kLanes) {
    Floats y = load(static_cast<const T*>(x) + i, count - i);
    store(total + i, fma(y, splat(factor), load(total + i, count - i)), count - i);
  }
}

template <class T>
float dot(const void* first, const void* second, Size count) {
  const T *a = static_cast<const T*>(first), *b = static_cast<const T*>(second);
  Floats sums[4] = {};
  Size i = 0;
  while (i + 4 * kLanes <= count) {
    UNROLL for (int j = 0; j < 4; j++, i += kLanes) sums[j] = fma(load(a + i), load(b + i), sums[j]);
  }
  Floats total = sums[0] + sums[1] + sums[2] + sums[3];
  for (; i < count; i += kLanes) total = fma(load(a + i, count - i), load(b + i, count - i), total);
  return sum(total);
}

template <class T>
void activate(const void* from, void* to, Size width, Activation activation, bool gated) {
  const T* x = static_cast<const T*>(from);
  for (Size i = 0; i < width; i += kLanes) {
    Floats y = activated(load(x + i, width - i), activation);
    if (gated) y *= multiplier(load(x + width + i, width - i), activation);
    store(static_cast<T*>(to) + i, y, width - i);
  }
}

// `out` may be `x`.
template <class From, class T>
INLINE void normalize(const From* x, From* out, Size size, const T* weight, const T* bias,
                      float eps, bool centered) {
  float mean = 0;
  if (centered) {
    Floats total = {};
    for (Size i = 0; i < size; i += kLanes) total += load(x + i, size - i);
    mean = sum(total) / size;
  }
  Floats squares = {};
  for (Size i = 0; i < size; i += kLanes) {
    Floats y = indices(i) < std::int32_t(size) ? load(x + i, size - i) - mean : Floats{};
    squares = fma(y, y, squares);
  }
  const float inverse_std = 1 / __builtin_sqrtf(sum(squares) / size + eps);
  for (Size i = 0; i < size; i += kLanes) {
    Floats y = (load(x + i, size - i) - mean) * inverse_std * load(weight + i, size - i);
    store(out + i, bias ? y + load(bias + i, size - i) : y, size - i);
  }
}

template <class T>
void norm(const Norm& job, Size row) {
  const Size size = job.size;
  const T* x = static_cast<const T*>(job.x) + row * size;
  if (job.residual) {
    T* total = static_cast<T*>(job.residual) + row * size;
    for (Size i = 0; i < size; i += kLanes) {
      store(total + i, load(x + i, size - i) + load(total + i, size - i), size - i);
    }
    x = total;
  }
  normalize(x, static_cast<T*>(job.out) + row * size, size, static_cast<const T*>(job.weight),
            static_cast<const T*>(job.bias), job.eps, job.centered);
}

}  // namespace vllm::ISA
