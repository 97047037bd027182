// One panel of integer weights times a block of tokens, whose inputs are quantized to int8.
//
// A strip of weights is unpacked into registers once, and the tokens pass by it. So one loop serves
// any number of tokens: with one it runs at the memory's speed, and with many unpacking is free.
#pragma once

#include "bytes.h"
#include "linear.h"

namespace vllm::ISA {

constexpr int kSteps = kStrip / 4;
constexpr int kPrefetchBytes = 4096;  // Bytes by which fetching is ahead.
constexpr Size kPassRows = 64;  // Their sums stay in the first-level cache.
// Tokens pass in tiles that fill the registers. Those that are left over go alone.
constexpr int kStripRows = 4, kStripVectors = kLanes == 16 ? 2 : 1, kLoneVectors = 4;

// Weights that are too wide for the dot product are taken a nibble at a time.
constexpr bool by_nibbles(Size bits) { return bits > kWidestWeight; }

// What the stored bits stand for.
enum class Values { integers, fp4, levels };

// A strip is summed in halves if they have scales of their own, or if the whole could overflow.
INLINE bool in_halves(const IntFormat& format) { return format.group % kStrip || format.bits == 6; }

// Leaves in `x` what the rounding lost.
inline void quantize_inputs(const IntFormat& format, float* x, QuantizedStrip* out) {
  constexpr int kVectors = kStrip / kLanes;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  const Size bits = format.lookup ? 8 : format.bits;
  const std::uint32_t middle = format.factors ? kFp4Middle : by_nibbles(bits) ? 8 : 1 << (bits - 1);
  const Words place = kPairedSums ? (Words)(indices(0) & 2) << 3 : Words{};
  const int parts = in_halves(format) ? 2 : 1;
  float total = 0;
  for (Size strip = 0, left = format.group; strip < format.strips; strip++, out += format.rows) {
    Ints most = (Ints)splat(0x1p-100f);  // Compared as integers, under which NaN is the greatest.
    UNROLL for (int v = 0; v < kVectors; v++) {
      const Ints size = (Ints)load(x + v * kLanes) & INT32_MAX;
      most = size > most ? size : most;
    }
    const Floats top = (Floats)fold(most, [](Ints a, Ints b) { return a > b ? a : b; });
    const Floats scale = top * (1 / 127.f), inverse = 127.f / top;
    Words sums[2] = {};
    UNROLL for (int v = 0; v < kVectors; v++, x += kLanes) {
      const Floats shifted = load(x) * inverse + kRounder;
      const Words values = (Words)shifted - (Words)splat(kRounder);
      store_bytes(out->values + v * kLanes, values);
      store(x, load(x) - (shifted - kRounder) * scale);
      sums[2 * v / kVectors] += values << place;
    }
    if (parts == 1) sums[0] += sums[1];
    out->scale = scale[0];
    for (int part = 0; part < parts; part++) {
      const std::uint32_t both = sum(sums[part]), start = both * -middle;
      // The lower of a pair of sums has borrowed from the upper if it is negative.
      out->starts[part] = kPairedSums ? start + (start << 1 & 0x10000) : start;
      const std::int16_t lower = both, upper = (both - lower) >> 16;
      out->totals[part] = total += scale[0] * (kPairedSums ? lower + upper : lower);
      if ((left -= kStrip / parts) == 0) total = 0, left = format.group;
    }
  }
}

template <int Width>
INLINE Words field(const std::uint32_t* plane, int step, int up = 0) {
  constexpr std::uint32_t kMask = 0x01010101u * ((1 << Width) - 1);
  const Words word = read<Words>(plane + step * Width / 8 * kPanel);
  const int down = step * Width % 8 - up;
  return (down < 0 ? word << -down : word >> down) & kMask << up;
}

// A step's weights, as bytes.
template <int Bits>
INLINE Words unpack(const std::uint32_t* words, int step, int nibble) {
  constexpr int kLow = kLowPlane[Bits], kHigh = Bits - kLow;
  const Words low = field<kLow>(words, step);
  if constexpr (kHigh) return low | field<kHigh>(words + kLow * kPanel, step, kLow);
  return by_nibbles(Bits) ? (nibble ? low : low >> 4) & 0x0F0F0F0F : low;
}

INLINE Words repeat(const void* word) { return Words{} + read<std::uint32_t>(word); }

// One pass over a strip: the whole of it or a half, and of wide weights one nibble.
template <int Bits, int Parts, Values Kind>
struct Pass {
  static constexpr int kNibbles = by_nibbles(Kind == Values::levels ? 8 : Bits) ? 2 : 1;
  static constexpr int kCount = Parts * kNibbles, kLength = kSteps / Parts;
  int part, nibble;  // The high nibble comes first.

  INLINE Pass(int number) : part(number / kNibbles), nibble(number % kNibbles) {}

  INLINE Words weights(const IntFormat& format, const std::uint32_t* words, int step) const {
    const Words values = unpack<Bits>(words, part * kLength + step, nibble);
    if (Kind == Values::levels) return look_up(format.levels[kNibbles - 1 + nibble], values);
    return Kind == Values::fp4 ? look_up(kFp4Values, values) : values;
  }

  // `w(v, step)` gives weights. Sums that grow side by side hide each other's latency.
  template <int Rows, int Vectors, class Weights>
  INLINE void add(Weights w, const float* scales, const QuantizedStrip* x, float* sums) const {
    Words dots[Rows][Vectors];
    auto each = [&](auto visit) __attribute__((always_inline)) {
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < Vectors; v++) visit(dots[row][v], row, v);
      }
    };
    each([&](Words& dot, int row, int) { dot = nibble ? Words{} : repeat(x[row].starts + part); });
    UNROLL for (int step = 0; step < kLength; step++) {
      each([&](Words& dot, int row, int v) {
        dot = add_dots(dot, w(v, step), repeat(x[row].values + 4 * (part * kLength + step)));
      });
    }
    each([&](Words& dot, int, int) { dot = (Words)total_of(dot, kNibbles == 2 && !nibble); });
    each([&](Words& dot, int, int v) {
      dot = in_order((Words)((Floats)dot * load(scales + part * kPanel + v * kLanes)));
    });
    each([&](Words& dot, int row, int v) {
      float* to = sums + row * kPanel + v * kLanes;
      store(to, fma((Floats)dot, splat(x[row].scale), load(to)));
    });
  }
};

// Adds a strip to `sums`, and meanwhile fetches one further on.
template <int Bits, int Parts, Values Kind = Values::integers>
__attribute__((noinline)) void add_strip(const std::uint32_t* words, const float* scales,
                                         const QuantizedStrip* x, Size rows, float* sums,
                                         const IntFormat& format) {
  using Pass = Pass<Bits, Parts, Kind>;
  const Size tiled = rows & -kStripRows;
  std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(words) + kPrefetchBytes;
  for (int column = 0; tiled && column < kPanel; column += kStripVectors * kLanes) {
    UNROLL for (int i = 0; i < kStripVectors * kLanes * Bits * 4; i += kCacheLine) {
      prefetch(ahead + column * Bits * 4 + i);
    }
    UNROLL for (int number = 0; number < Pass::kCount; number++) {
      const Pass pass(number);
      Words held[kStripVectors][Pass::kLength];
      UNROLL for (int v = 0; v < kStripVectors; v++) {
        UNROLL for (int i = 0; i < Pass::kLength; i++) {
          held[v][i] = pass.weights(format, words + column + v * kLanes, i);
        }
      }
      for (Size row = 0; row < tiled; row += kStripRows) {
        pass.template add<kStripRows, kStripVectors>(
            [&](int v, int step) { return held[v][step]; }, scales + column, x + row,
            sums + row * kPanel + column);
      }
    }
  }
  // These are bound by memory, which is fastest if it is asked for a line at a time, evenly.
  constexpr int kLines = kLoneVectors * kLanes * Bits * 4 / kCacheLine;
  constexpr int kReads = Pass::kCount * Pass::kLength * kLoneVectors;
  const Size hop = rows == 1 ? kCacheLine : rows == 2 ? kCacheLine / 2 : kCacheLine / 3 + 1;
  for (Size row = tiled; row < rows; row++) {
    for (int column = 0; column < kPanel; column += kLoneVectors * kLanes) {
      UNROLL for (int number = 0; number < Pass::kCount; number++) {
        const Pass pass(number);
        auto fresh = [&](int v, int step) __attribute__((always_inline)) {
          const int reads = (number * Pass::kLength + step) * kLoneVectors + v;
          if (reads * kLines % kReads < kLines) prefetch(ahead), ahead += hop;
          return pass.weights(format, words + column + v * kLanes, step);
        };
        pass.template add<1, kLoneVectors>(fresh, scales + column, x + row,
                                           sums + row * kPanel + column);
      }
    }
  }
}

inline auto strip_kernel(const IntFormat& format, bool halves) {
  if (format.factors) return halves ? add_strip<4, 2, Values::fp4> : add_strip<4, 1, Values::fp4>;
  if (format.lookup) {
    return halves ? add_strip<4, 2, Values::levels> : add_strip<4, 1, Values::levels>;
  }
  switch (format.bits) {
    case 2: return halves ? add_strip<2, 2> : add_strip<2, 1>;
    case 3: return halves ? add_strip<3, 2> : add_strip<3, 1>;
    case 4: return halves ? add_strip<4, 2> : add_strip<4, 1>;
    case 5: return halves ? add_strip<5, 2> : add_strip<5, 1>;
    case 6: return add_strip<6, 2>;
    default: return halves ? add_strip<8, 2> : add_strip<8, 1>;
  }
}

// The panel's `line` of scales or offsets.
INLINE void load_line(const IntFormat& format, Size line, float* to) {
  if (format.scale_type == Type::f32) {
    return convert(static_cast<const float*>(format.scales) + line * kPanel, to, kPanel);
  }
  const F16* from = static_cast<const F16*>(format.scales) + line * kPanel;
  UNROLL for (int i = 0; i < kPanel; i += kLanes) store(to + i, load(from + i));
  for (int i = 0; i < 2; i++) prefetch(reinterpret_cast<std::uintptr_t>(from) + 1024 + i * kCacheLine);
}

__attribute__((noinline)) inline void add_panel(const Matmul& matmul, Size panel,
                                                const QuantizedStrip* x, Size rows,
                                                float (*sums)[kPanel]) {
  const IntFormat& format = *matmul.integers;
  const int parts = in_halves(format) ? 2 : 1, lines = 1 + format.offsets;
  const auto add = strip_kernel(format, parts == 2);
  const Size stride = format.bits * kPanel, last = ((panel + 1) * format.groups - 1) * lines;
  const auto* words = static_cast<const std::uint32_t*>(matmul.weights);
  words += panel * format.strips * stride;
  alignas(kCacheLine) float scales[2][kPanel], offsets[kPanel];
  Size line = panel * format.groups * lines, left = format.group;
  for (Size strip = 0; strip < format.strips; strip++, words += stride, x += format.rows) {
    for (int part = 0; part < parts; part++) {
      load_line(format, min(line, last), scales[part]);  // A last half may be only padding.
      if (left -= kStrip / parts) continue;
      if (format.offsets && line <= last) {
        load_line(format, line + 1, offsets);
        for (Size row = 0; row < rows; row++) {
          const Floats total = splat(x[row].totals[part]);
          UNROLL for (int i = 0; i < kPanel; i += kLanes) {
            store(sums[row] + i, fma(load(offsets + i), total, load(sums[row] + i)));
          }
        }
      }
      line += lines, left = format.group;
    }
    add(words, scales[0], x, rows, sums[0], format);
  }
}

template <class T>
void integer_linear(const Matmul& matmul, Size panel, Size first_row, Size rows) {
  const IntFormat& format = *matmul.integers;
  alignas(kCacheLine) float sums[kPassRows][kPanel];
  for (Size left = ceil_div(rows, kPassRows); left; left--) {
    const Size count = ceil_div(rows, left);
    __builtin_memset(sums, 0, count * sizeof sums[0]);
    const QuantizedStrip* x = static_cast<const QuantizedStrip*>(matmul.x) + first_row;
    for (Size term = 0; term < format.terms; term++) {
      add_panel(matmul, panel, x + term * format.strips * format.rows, count, sums);
    }
    if (format.factors) scale_sums(format.factors + panel * kPanel, count, sums);
    epilogue<T>(matmul, panel, first_row, count, sums);
    first_row += count, rows -= count;
  }
}

}  // namespace vllm::ISA
