// One panel of packed weights times a block of tokens.
//
// The panel is taken in slices that stay in cache while every tile of tokens passes over them. The
// tiles share the work of fetching the next slice, so memory is read evenly, beside the arithmetic.
#pragma once

#include "functions.h"
#include "tile.h"

namespace vllm::ISA {

// Few tokens are bound by memory, and want a short lead. Many want to spill their sums seldom.
constexpr Size slice_bytes(Size rows) { return rows <= 24 ? 32 << 10 : 128 << 10; }

template <class T>
struct Slice {
  const typename Dot<T>::Operand* x;
  const T* weights;
  Size row_stride, steps;
  bool first;
};

// Adds a slice to `sums`, and meanwhile fetches `share` bytes for each step from `ahead` on.
template <class T, int Rows, bool Streaming>
__attribute__((noinline)) void multiply(const Slice<T>& slice, Size first_row,
                                        float (*sums)[kPanel], std::uintptr_t ahead, Size share) {
  using Tile = Tile<T, Rows>;
  constexpr int kDepth = Dot<T>::kDepth, kPasses = kPanel / Tile::kWidth;
  constexpr int kBytes = Tile::kWidth * kDepth * sizeof(T);
  constexpr int kFetches = Streaming && kBytes > kCacheLine ? kBytes / kCacheLine : 1;
  const Size stride = slice.row_stride, hop = ceil_div(share, kPasses * kFetches);
  for (int column = 0; column < kPanel; column += Tile::kWidth) {
    Tile tile;
    tile.clear();
    if (!slice.first) {
      tile.each([&](Floats& total, int row, int i) { total = load(sums[row] + column + i); });
    }
    const auto* x = slice.x + first_row * stride;
    const T* w = slice.weights + column * kDepth;
    for (Size step = slice.steps; step; step--, x += kDepth, w += kPanel * kDepth) {
      UNROLL for (int i = 0; i < kFetches; i++, ahead += hop) prefetch(ahead);
      tile.add(x, stride, [&](int v) { return Dot<T>::weights(w + v * kLanes * kDepth); });
    }
    tile.each([&](Floats& total, int row, int i) { store(sums[row] + column + i, total); });
  }
}

// Each output by its own factor.
inline void scale_sums(const float* factors, Size rows, float (*sums)[kPanel]) {
  for (Size row = 0; row < rows; row++) {
    UNROLL for (int i = 0; i < kPanel; i += kLanes) {
      store(sums[row] + i, load(sums[row] + i) * load(factors + i));
    }
  }
}

template <class T>
void epilogue(const Matmul& matmul, Size panel, Size first_row, Size rows,
                   const float (*sums)[kPanel]) {
  const Size span = matmul.gated ? kPanel / 2 : kPanel, first = panel * span;
  const Size width = matmul.width, count = min(span, width - first);
  const Activation activation = matmul.activation;
  const bool gated = matmul.gated;
  float bias[kPanel] = {};
  if (const T* all = static_cast<const T*>(matmul.bias)) {
    convert(all + first, bias, count);
    if (gated) convert(all + width + first, bias + span, count);
  }
  T* out = static_cast<T*>(matmul.out) + first_row * width + first;
  for (Size row = 0; row < rows; row++, out += width) {
    for (Size i = 0; i < count; i += kLanes) {
      Floats y = activated(load(sums[row] + i) + load(bias + i), activation);
      if (gated) y *= multiplier(load(sums[row] + span + i) + load(bias + span + i), activation);
      store(out + i, y, count - i);
    }
  }
}

template <class T>
void linear(const Matmul& matmul, Size panel, Size first_row, Size rows) {
  constexpr Size kDepth = Dot<T>::kDepth, kStepBytes = kPanel * kDepth * sizeof(T);
  alignas(kCacheLine) float sums[kBlockRows][kPanel];
  const Size steps = matmul.steps, stride = steps * kDepth;
  const Size most = ceil_div(steps, ceil_div(steps * kStepBytes, slice_bytes(rows)));
  const Size share = ceil_div(kStepBytes, ceil_div(rows, kTileRows));
  const auto* x = static_cast<const typename Dot<T>::Operand*>(matmul.x) + first_row * stride;
  const T* weights = static_cast<const T*>(matmul.weights) + panel * stride * kPanel;
  for (Size step = 0; step < steps; step += most) {
    const Slice<T> slice{x + step * kDepth, weights + step * kDepth * kPanel, stride,
                         min(most, steps - step), step == 0};
    std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(slice.weights) + most * kStepBytes;
    for_tiles(rows, [&]<int Rows>(Size row) {
      if (share > kCacheLine) {
        multiply<T, Rows, true>(slice, row, sums + row, ahead, share);
      } else {
        multiply<T, Rows, false>(slice, row, sums + row, ahead, share);
      }
      ahead += share * slice.steps;
    });
  }
  epilogue<T>(matmul, panel, first_row, rows, sums);
}

}  // namespace vllm::ISA
