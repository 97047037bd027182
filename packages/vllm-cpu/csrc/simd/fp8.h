// The 8-bit floats of a cache, which are read and written by way of float16.
#pragma once

#include "bytes.h"

namespace vllm::ISA {

// E4M3 stands here for a 256th of its value, which gives both the exponents of float16.
enum class E4M3 : std::uint8_t {};
enum class E5M2 : std::uint8_t {};

INLINE Shorts extend_signs(const void* from) {
#if defined(__AVX512F__)
  return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from));
#elif defined(__AVX2__)
  return (Shorts)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
#else
  return __builtin_convertvector(read<Bytes>(from), Shorts);
#endif
}

INLINE Floats from_halves(Shorts bits) { return load(reinterpret_cast<const F16*>(&bits)); }
INLINE Floats load(const E4M3* from) { return from_halves(extend_signs(from) << 7 & 0xBFFF); }
INLINE Floats load(const E5M2* from) { return from_halves(extend_signs(from) << 8); }

// The bits of the float16 that is nearest to `x`, of those up to `most` with so short a `Mantissa`.
template <int Mantissa>
INLINE Words shortened(Floats x, float most) {
  const Floats size = vmin((Floats)((Ints)x & INT32_MAX), splat(most));
  const Floats power = vmax((Floats)((Ints)size & 0x7F800000), splat(0x1p-14f));
  const Floats rounder = power * float(1 << (23 - Mantissa));
  Shorts bits;
  store(reinterpret_cast<F16*>(&bits), size + rounder - rounder);
  return extend(bits) & 0x7FFF;
}

INLINE Words sign_of(Floats x) { return (Words)x >> 24 & 0x80; }
INLINE void store(E4M3* to, Floats x) {
  store_bytes(to, (shortened<3>(x, 448.f / 256) >> 7 & 0x7F) | sign_of(x));
}
INLINE void store(E5M2* to, Floats x) { store_bytes(to, shortened<2>(x, 57344) >> 8 | sign_of(x)); }

}  // namespace vllm::ISA
