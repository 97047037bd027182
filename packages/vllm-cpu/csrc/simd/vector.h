// Vectors as wide as the instruction set that this file is compiled for.
//
// Nothing under simd/ may use a function or template from outside its namespace: the linker would
// keep one copy of it, perhaps the one with instructions that the machine lacks.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cstddef>

#include "../kernels.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace vllm::ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef std::int8_t Bytes __attribute__((vector_size(kLanes)));

enum class F16 : std::uint16_t {};
enum class BF16 : std::uint16_t {};

constexpr float kInfinity = __builtin_inff();

INLINE Size min(Size a, Size b) { return a < b ? a : b; }
INLINE Size max(Size a, Size b) { return a > b ? a : b; }
INLINE Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }

template <class V>
INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats vmax(Floats a, Floats b) { return b > a ? b : a; }  // Passes over NaN in `b`.
INLINE Floats vmin(Floats a, Floats b) { return b < a ? b : a; }

// `first`, `first + 1`, and so on.
INLINE Ints indices(Size first) {
  static constexpr std::int32_t kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kCounting) + std::int32_t(first);
}

// The build forbids the compiler to fuse on its own, which it would do in some loops and not others.
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// Lanes that are `distance` apart, a power of two, change places.
template <class V>
INLINE V swapped(V x, int distance) {
#if defined(__clang__)
  V other = x;
  for (int i = 0; i < kLanes; i++) other[i] = x[i ^ distance];
  return other;
#else
  return __builtin_shuffle(x, indices(0) ^ distance);
#endif
}

template <class V, class Combine>
INLINE V fold(V x, Combine combine) {
  UNROLL for (int distance = kLanes / 2; distance; distance /= 2) {
    x = combine(x, swapped(x, distance));
  }
  return x;
}

template <class V>
INLINE auto sum(V x) {
  return fold(x, [](V a, V b) { return a + b; })[0];
}
INLINE float reduce_max(Floats x) {
  return fold(x, [](Floats a, Floats b) { return vmax(a, b); })[0];
}

INLINE Words extend(Shorts x) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const BF16* from) { return (Floats)(extend(read<Shorts>(from)) << 16); }
INLINE Floats load(const F16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16(read<float16x4_t>(from));
#else
  Words half = extend(read<Shorts>(from)), size = half & 0x7FFF;
  Words normal = (size << 13) + (size >= 0x7C00 ? Words{} + (224 << 23) : Words{} + (112 << 23));
  Floats tiny = __builtin_convertvector((Ints)size, Floats) * 0x1p-24f;
  return (Floats)((size < 0x400 ? (Words)tiny : normal) | (half & 0x8000) << 16);
#endif
}

// These round to nearest, ties to even.
INLINE void store(float* to, Floats x) { write(to, x); }
INLINE void store(BF16* to, Floats x) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtneps_pbh(x));
#else
  Words bits = (Words)x, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(x == x ? rounded : Words{} + 0x7FC0, Shorts));
#endif
}
INLINE void store(F16* to, Floats x) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  write(to, vcvt_f16_f32((float32x4_t)x));
#else
  Words size = (Words)x & 0x7FFFFFFF;
  Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  Words tiny = (Words)((Floats)size + 0.5f) & 0x7FF;  // A step of 0.5f is the least half.
  Words half = (Floats)size < 0x1p-14f ? tiny : normal;
  half = (Floats)size >= 65520.0f ? Words{} + 0x7C00 : x == x ? half : Words{} + 0x7E00;
  write(to, __builtin_convertvector(half | ((Words)x >> 16 & 0x8000), Shorts));
#endif
}

// These touch at most `count` elements. The lanes past them load as zero.
template <class T>
INLINE Floats load(const T* from, Size count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T part[kLanes] = {};
  __builtin_memcpy(part, from, count * sizeof(T));
  return load(part);
}

template <class T>
INLINE void store(T* to, Floats x, Size count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, x);
  T part[kLanes];
  store(part, x);
  __builtin_memcpy(to, part, count * sizeof(T));
}

template <class T>
INLINE const T* row_of(StridedRows rows, Size row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

template <class From, class To>
INLINE void convert(const From* from, To* to, Size count) {
  for (Size i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

}  // namespace vllm::ISA
