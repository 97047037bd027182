// One panel of weights that are sums of codebooks' entries, as AQLM's are, times a block of tokens.
//
// A slice of a few outputs' weights is decoded into the first-level cache, and the tokens pass by
// it. Lanes take the inputs by turns, and are added up at the end of each slice.
#pragma once

#include "linear.h"

namespace vllm::ISA {

constexpr Size kSliceStrips = 16;
constexpr int kDecodedOutputs = 4, kDecodedRows = 3;  // Their sums fill the registers.
constexpr int kEntryLanes = kLanes < kEntry ? kLanes : kEntry;

typedef float Decoded[kDecodedOutputs][kSliceStrips * kStrip];

// Reads kEntryLanes elements, and no more.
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

// One output's weights, from its `words` and its `table` of books.
template <class Code, class T, int Books>
void decode(const std::uint32_t* words, Size strips, const void* table, Size entries, float* to) {
  constexpr int kBits = 8 * sizeof(Code), kWords = kStrip / kEntry * Books * kBits / 32;
  const Size book_size = (kBits == 8 ? 256 : entries) * kEntry;
  const std::uint32_t mask = book_size / kEntry - 1;
  for (; strips; strips--, words += kWords * kPanel) {
    std::uint32_t held[kWords];
    UNROLL for (int i = 0; i < kWords; i++) held[i] = words[i * kPanel];
    UNROLL for (int i = 0; i < kStrip; i += kEntryLanes, to += kEntryLanes) {
      Floats total;
      UNROLL for (int book = 0; book < Books; book++) {
        const int bit = (i / kEntry * Books + book) * kBits;
        const Size code = held[bit / 32] >> bit % 32 & mask;
        const Floats entry = load_entry(static_cast<const T*>(table) + book * book_size +
                                        code * kEntry + i % kEntry);
        total = book ? total + entry : entry;
      }
      __builtin_memcpy(to, &total, kEntryLanes * sizeof(float));
    }
  }
}

template <class Code, class T>
auto decoder(Size books) {
  switch (books) {
    case 1: return decode<Code, T, 1>;
    case 2: return decode<Code, T, 2>;
    case 4: return decode<Code, T, 4>;
    default: return decode<Code, T, 8>;
  }
}

template <class T>
void decode_codes(const CodeFormat& format, const std::uint32_t* words, Size table, Size strips,
                  float* to) {
  const bool bytes = format.entries == 256;
  const auto run = bytes ? decoder<std::uint8_t, float>(format.books)
                         : decoder<std::uint16_t, T>(format.books);
  const Size table_bytes = format.books * format.entries * kEntry * (bytes ? 4 : sizeof(T));
  table = min(max(table, 0), format.table_count - 1);
  run(words, strips, format.codebooks + table * table_bytes, format.entries, to);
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
      for (Size i = column; i < column + kDecodedOutputs; i++) {
        decode_codes<T>(format, words + i, format.tables[panel * kPanel + i], strips,
                        decoded[i - column]);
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
