// One panel of weights that are sums of codebooks' entries, as AQLM's are, times a block of tokens.
//
// A slice of a few outputs' weights is decoded into the first-level cache, and the tokens pass by
// it. A lone token takes them from registers. Lanes take the inputs by turns, and are added up at the
// end of each slice.
#pragma once

#include "linear.h"

namespace vllm::ISA {

constexpr Size kSliceStrips = 16;
constexpr int kDecodedOutputs = 4, kDecodedRows = 3;  // Their sums fill the registers.

typedef float Decoded[kDecodedOutputs][kSliceStrips * kStrip];

// Reads no more than an entry.
template <class T>
INLINE Floats load_entry(const T* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_zextps256_ps512(read<__m256>(from));
  const __m256i padded = _mm256_zextsi128_si256(read<__m128i>(from));
  if constexpr (sizeof(T) == 2) return load(reinterpret_cast<const T*>(&padded));
#else
  return load(from);
#endif
}

// One output's codes, and its table of books.
template <class Code, class T, int Books>
struct Codes {
  static constexpr int kWords = kStrip / kEntry * Books * sizeof(Code) / 4;
  const std::uint32_t* words;
  const T* table;

  INLINE Codes(const CodeFormat& format, const std::uint32_t* words, Size number) : words(words) {
    number = min(max(number, 0), format.table_count - 1);
    table = reinterpret_cast<const T*>(format.codebooks) + number * Books * format.entries * kEntry;
  }

  INLINE Floats entry_sum(Size strip, int input, Size entries) const {
    if (sizeof(Code) == 1) entries = 256;
    Floats total;
    UNROLL for (int book = 0; book < Books; book++) {
      const int byte = (input / kEntry * Books + book) * sizeof(Code);
      const auto* word = reinterpret_cast<const char*>(words + (strip * kWords + byte / 4) * kPanel);
      const Size code = read<Code>(word + byte % 4) & (entries - 1);
      const Floats entry = load_entry(table + (book * entries + code) * kEntry + input % kEntry);
      total = book ? total + entry : entry;
    }
    return total;
  }

  // Those of a strip from `input` on.
  INLINE Floats weights(Size strip, int input, Size entries) const {
#if defined(__AVX512F__)
    const __m256 upper = _mm512_castps512_ps256(entry_sum(strip, input + kEntry, entries));
    return _mm512_insertf32x8(entry_sum(strip, input, entries), upper, 1);
#else
    return entry_sum(strip, input, entries);
#endif
  }
};

// Calls `body` with the kind of Codes that `format` has.
template <class T, class Body>
INLINE void with_codes(const CodeFormat& format, Body body) {
  auto by_books = [&]<class Code, class Entry>() {
    switch (format.books) {
      case 1: return body.template operator()<Codes<Code, Entry, 1>>();
      case 2: return body.template operator()<Codes<Code, Entry, 2>>();
      case 4: return body.template operator()<Codes<Code, Entry, 4>>();
      default: return body.template operator()<Codes<Code, Entry, 8>>();
    }
  };
  if (format.entries == 256) return by_books.template operator()<std::uint8_t, float>();
  by_books.template operator()<std::uint16_t, T>();
}

template <class T>
__attribute__((noinline)) void decode_codes(const CodeFormat& format, const std::uint32_t* words,
                                            Size table, Size strips, float* to) {
  with_codes<T>(format, [=, entries = format.entries, &format]<class Codes>() {
    const Codes codes(format, words, table);
    for (Size strip = 0; strip < strips; strip++) {
      UNROLL for (int i = 0; i < kStrip; i += kLanes) {
        store(to + strip * kStrip + i, codes.weights(strip, i, entries));
      }
    }
  });
}

// For one token, with the sums that `add_decoded` would give.
template <class T>
__attribute__((noinline)) void add_codes(const CodeFormat& format, const std::uint32_t* words,
                                         const std::int32_t* tables, Size strips, const float* x,
                                         float* sums) {
  with_codes<T>(format, [&]<class Codes>() {
    auto of = [&](int output) { return Codes(format, words + output, tables[output]); };
    const Codes codes[kDecodedOutputs] = {of(0), of(1), of(2), of(3)};
    Floats totals[kDecodedOutputs] = {};
    for (Size strip = 0; strip < strips; strip++) {
      UNROLL for (int i = 0; i < kStrip; i += kLanes) {
        const Floats inputs = load(x + strip * kStrip + i);
        UNROLL for (int output = 0; output < kDecodedOutputs; output++) {
          const Floats w = codes[output].weights(strip, i, format.entries);
          totals[output] = fma(w, inputs, totals[output]);
        }
      }
    }
    UNROLL for (int i = 0; i < kDecodedOutputs; i++) sums[i] += sum(totals[i]);
  });
}

template <int Rows>
__attribute__((noinline)) void add_decoded(const Decoded& weights, const float* x, Size stride,
                                           Size count, float* sums) {
  Floats totals[Rows][kDecodedOutputs] = {};
  for (Size i = 0; i < count; i += kLanes) {
    Floats inputs[Rows];
    UNROLL for (int row = 0; row < Rows; row++) inputs[row] = load(x + row * stride + i);
    UNROLL for (int output = 0; output < kDecodedOutputs; output++) {
      const Floats w = load(weights[output] + i);
      UNROLL for (int row = 0; row < Rows; row++) {
        totals[row][output] = fma(w, inputs[row], totals[row][output]);
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int output = 0; output < kDecodedOutputs; output++) {
      sums[row * kPanel + output] += sum(totals[row][output]);
    }
  }
}

template <class T>
void codebook_linear(const Matmul& matmul, Size panel, Size first_row, Size rows) {
  const CodeFormat& format = *matmul.codes;
  alignas(kCacheLine) float sums[kBlockRows][kPanel];
  alignas(kCacheLine) Decoded decoded;
  __builtin_memset(sums, 0, rows * sizeof sums[0]);
  const Size stride = matmul.steps * kStrip, strip_words = format.words * kPanel;
  const Size share = kSliceStrips * format.words * kDecodedOutputs * 4;  // Of a slice's bytes.
  for (Size strip = 0; strip < matmul.steps; strip += kSliceStrips) {
    const Size strips = min(kSliceStrips, matmul.steps - strip);
    const float* x = static_cast<const float*>(matmul.x) + first_row * stride + strip * kStrip;
    const auto* words = static_cast<const std::uint32_t*>(matmul.weights);
    words += (panel * matmul.steps + strip) * strip_words;
    std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(words + strips * strip_words);
    for (Size column = 0; column < kPanel; column += kDecodedOutputs, ahead += share) {
      for (Size i = 0; i < share; i += kCacheLine) prefetch(ahead + i);
      const std::int32_t* tables = format.tables + panel * kPanel + column;
      if (rows == 1) {
        add_codes<T>(format, words + column, tables, strips, x, sums[0] + column);
        continue;
      }
      for (int i = 0; i < kDecodedOutputs; i++) {
        decode_codes<T>(format, words + column + i, tables[i], strips, decoded[i]);
      }
      for (Size row = 0; row < rows; row += kDecodedRows) {
        const Size left = rows - row;
        const auto add = left == 1 ? add_decoded<1> : left == 2 ? add_decoded<2> : add_decoded<3>;
        add(decoded, x + row * stride, stride, strips * kStrip, sums[row] + column);
      }
    }
  }
  scale_sums(format.factors + panel * kPanel, rows, sums);
  epilogue<T>(matmul, panel, first_row, rows, sums);
}

}  // namespace vllm::ISA
