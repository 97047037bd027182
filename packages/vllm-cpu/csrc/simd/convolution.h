// The causal convolution of some channels of one request.
#pragma once

#include "functions.h"

namespace vllm::ISA {

template <class T>
void convolve(const Convolution& job, const Span& span, Size first, Size count) {
  const Size kept = job.width - 1, channels = job.channels;
  T* states = static_cast<T*>(job.state) + first;
  const T* weight = static_cast<const T*>(job.weight) + first;
  const T* bias = job.bias ? static_cast<const T*>(job.bias) + first : nullptr;
  // Negative times count back from the end of the old state. Null stands for zeros.
  auto input = [&](Size time) -> const T* {
    if (time >= 0) return row_of<T>(job.x, span.token + time) + first;
    return span.source == kNullSlot ? nullptr : states + ((span.source + 1) * kept + time) * channels;
  };

  for (Size time = 0; time < span.count; time++) {
    const T* window[kMaxTaps];
    for (Size tap = 0; tap <= kept; tap++) window[tap] = input(time + tap - kept);
    T* out = static_cast<T*>(job.out) + (span.token + time) * channels + first;
    for (Size i = 0; i < count; i += kLanes) {
      Floats total = bias ? load(bias + i, count - i) : Floats{};
      for (Size tap = 0; tap <= kept; tap++) {
        const Floats value = window[tap] ? load(window[tap] + i, count - i) : Floats{};
        total = fma(value, load(weight + tap * channels + i, count - i), total);
      }
      store(out + i, activated(total, job.activation), count - i);
    }
  }

  // From the oldest on, so that in place each row is read before it is written.
  auto keep = [&](Size slot, Size end) {
    for (Size age = 0; age < kept; age++) {
      T* to = states + (slot * kept + age) * channels;
      if (const T* from = input(end - kept + age)) {
        __builtin_memmove(to, from, count * sizeof(T));
      } else {
        __builtin_memset(to, 0, count * sizeof(T));
      }
    }
  };
  if (span.snapshot != kNullSlot) keep(span.snapshot, span.mark);
  keep(span.slot, span.count);
}

}  // namespace vllm::ISA
