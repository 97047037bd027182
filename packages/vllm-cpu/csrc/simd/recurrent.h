// What recurrences share: the way from a request's old state to its new one.
#pragma once

#include "functions.h"

namespace vllm::ISA {

INLINE Floats softplus(Floats x) { return vmax(x, Floats{}) + log1p(exp(vmin(x, -x))); }

// Zero where it is tiny, as subnormal products are slow.
INLINE float decay_of(Floats exponent) {
  const float decay = exp(exponent)[0];
  return decay < 1e-20f ? 0 : decay;
}

// Calls `advance(token, count, from, to)` for each tile of the span's tokens, which must take the
// state `from` to `to`. They may be the same. A slot's is `size` floats at `states + slot * stride`.
template <class Advance>
INLINE void for_state_tiles(const Span& span, float* states, Size stride, Size size,
                            Advance advance) {
  const float* from = span.source == kNullSlot ? nullptr : states + span.source * stride;
  Size token = span.token;
  for (int part = span.snapshot == kNullSlot; part < 2; part++) {
    float* to = states + (part ? span.slot : span.snapshot) * stride;
    const Size end = span.token + (part ? span.count : span.mark);
    if (!from) from = static_cast<float*>(__builtin_memset(to, 0, size * sizeof(float)));
    if (token == end) __builtin_memmove(to, from, size * sizeof(float));
    for (; token < end; token += kStateTokens, from = to) {
      advance(token, min(kStateTokens, end - token), from, to);
    }
    token = end, from = to;
  }
}

}  // namespace vllm::ISA
