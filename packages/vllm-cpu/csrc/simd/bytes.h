// Dot products of bytes. Each 32-bit lane is an output, and takes four inputs at a step.
//
// Weights are unsigned, of at most kWidestWeight bits, and inputs are from -127 to 127. Where a lane
// holds two 16-bit sums, these wrap around on their way, and only their last values need to fit.
#pragma once

#include "vector.h"

namespace vllm::ISA {

typedef std::uint16_t Pairs __attribute__((vector_size(4 * kLanes)));
typedef std::int16_t SignedPairs __attribute__((vector_size(4 * kLanes)));

// GCC would otherwise regroup independent sums, and finish each before it begins the next.
INLINE Words in_order(Words x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
  return x;
}

#if defined(__AVX512VNNI__)

constexpr bool kPairedSums = false;
constexpr int kWidestWeight = 8;
INLINE Words add_dots(Words sums, Words w, Words x) {
  return in_order((Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x));
}

#elif defined(__ARM_FEATURE_DOTPROD)

constexpr bool kPairedSums = false;
constexpr int kWidestWeight = 7;
INLINE Words add_dots(Words sums, Words w, Words x) {
  return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)w, (int8x16_t)x);
}

#else

constexpr bool kPairedSums = true;
constexpr int kWidestWeight = 6;
INLINE Words add_dots(Words sums, Words w, Words x) {
#if defined(__AVX2__)
  Pairs products = (Pairs)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
#else
  Pairs even = (Pairs)((SignedPairs)((Pairs)x << 8) >> 8), odd = (Pairs)((SignedPairs)x >> 8);
  Pairs products = ((Pairs)w & 0xFF) * even + ((Pairs)w >> 8) * odd;
#endif
  return in_order((Words)((Pairs)sums + products));
}

#endif

// Times 16, if they are of `high` nibbles.
INLINE Floats total_of(Words sums, bool high) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
  sums = (Words)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(high ? 16 : 1));
#else
  if (kPairedSums) sums = (Words)(((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16));
  if (high) sums <<= 4;
#endif
  return __builtin_convertvector((Ints)in_order(sums), Floats);
}

// Each byte, which is below 16, becomes that entry of `table`.
INLINE Words look_up(const std::uint8_t* table, Words x) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)x);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)x);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)x);
#else
  std::uint8_t bytes[sizeof x];
  write(bytes, x);
  for (std::uint8_t& byte : bytes) byte = table[byte];
  return read<Words>(bytes);
#endif
}

// Each lane's lowest byte.
INLINE void store_bytes(void* to, Words x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low),
                                         _mm256_extracti128_si256(low, 1)));
#else
  write(to, __builtin_convertvector(x, Bytes));
#endif
}

}  // namespace vllm::ISA
