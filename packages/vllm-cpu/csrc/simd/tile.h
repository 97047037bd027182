// The register tile behind every matmul: linear layers, attention's scores and its values.
#pragma once

#include "fp8.h"

namespace vllm::ISA {

// How one step of a matmul is taken on weights of type T. Each lane is an output of its own.
template <class T>
struct Dot {
  using Operand = float;
  using Vector = Floats;
  static constexpr int kDepth = 1;
  static INLINE Vector weights(const T* from) { return load(from); }
  static INLINE Vector operand(const Operand* from) { return splat(read<float>(from)); }
  static INLINE Floats add(Floats total, Vector w, Vector x) { return fma(w, x, total); }
};

#if defined(__AVX512BF16__)
template <>
struct Dot<BF16> {
  using Operand = BF16;
  using Vector = Words;
  static constexpr int kDepth = 2;
  static INLINE Vector weights(const BF16* from) { return read<Words>(from); }
  static INLINE Vector operand(const BF16* from) { return Words{} + read<std::uint32_t>(from); }
  static INLINE Floats add(Floats total, Vector w, Vector x) {
    return _mm512_dpbf16_ps(total, (__m512bh)w, (__m512bh)x);
  }
};
#endif

constexpr int kTileRows = 6;

// As many vectors as leave the sums in registers, and at most a panel.
constexpr int tile_vectors(int rows) {
#if defined(__AVX512F__)
  return 4;
#elif defined(__aarch64__)
  return rows <= 2 ? 8 : 4;
#else
  return rows == 1 ? 8 : rows == 2 ? 4 : 2;
#endif
}

template <class T, int Rows>
struct Tile {
  using Operand = typename Dot<T>::Operand;
  using Vector = typename Dot<T>::Vector;
  static constexpr int kVectors = tile_vectors(Rows), kWidth = kVectors * kLanes;

  Floats sums[Rows][kVectors];

  template <class Visit>
  INLINE void each(Visit visit) {
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int v = 0; v < kVectors; v++) visit(sums[row][v], row, v * kLanes);
    }
  }

  INLINE void clear() {
    each([](Floats& total, int, int) { total = Floats{}; });
  }

  // One step. `weights(v)` gives the step's vector `v`.
  template <class Weights>
  INLINE void add(const Operand* x, Size row_stride, Weights weights) {
    Vector w[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) w[v] = weights(v);
    UNROLL for (int row = 0; row < Rows; row++) {
      Vector operand = Dot<T>::operand(x + row * row_stride);
      UNROLL for (int v = 0; v < kVectors; v++) {
        sums[row][v] = Dot<T>::add(sums[row][v], w[v], operand);
      }
    }
  }
};

// Calls `body<n>(first)` on even shares of `rows` that each fit a tile.
template <class Body>
INLINE void for_tiles(Size rows, Body body) {
  for (Size first = 0, left = ceil_div(rows, kTileRows); left; left--) {
    int count = ceil_div(rows - first, left);
    switch (count) {
      case 1: body.template operator()<1>(first); break;
      case 2: body.template operator()<2>(first); break;
      case 3: body.template operator()<3>(first); break;
      case 4: body.template operator()<4>(first); break;
      case 5: body.template operator()<5>(first); break;
      default: body.template operator()<6>(first);
    }
    first += count;
  }
}

constexpr int kCacheLine = 64;

// To the second-level cache. The address need not be valid.
INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace vllm::ISA
