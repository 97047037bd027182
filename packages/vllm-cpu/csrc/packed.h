// What linear layers and experts share: stacks of packed weights, and matmuls with them.
#pragma once

#include "ops.h"

namespace vllm {

inline Size count_panels(Size width, bool gated) {
  return ceil_div(width, gated ? kPanel / 2 : kPanel);
}

// How many inputs make a step of `packed`. Only bfloat16 is ever packed in pairs.
inline Size depth_of(const Array& packed) {
  return packed.type == Type::bf16 && packed.columns() == 2 * kPanel ? 2 : 1;
}

// The width of integer weights that are packed like this.
Size bits_of(const Array& packed);

// The word and the lowest bit of a strip's `input`, in a plane of `width` bits.
inline std::array<Size, 2> place_in_plane(Size input, Size width) {
  const Size bit = input / 4 * width;
  return {bit / 8, input % 4 * 8 + bit % 8};
}

// Consecutive rows, at most kBlockRows, that one matrix of a stack multiplies.
struct Block {
  Size matrix, first, rows;
};

// Rows of a matmul's input. If `picks` is null they are `data`'s own, and else those of them.
struct Inputs {
  const char* data;
  const Size* picks = nullptr;
};

// Matrices from `inputs` to `width` features of `type`, in the layouts that kernels.h describes.
class Stack {
 public:
  Stack(const Packed&, Type type, Size width, Size inputs, bool gated);

  Size matrices() const { return packed_.shape[0]; }

  // `blocks` cover the rows of `out`, in order. `bias`, if any, has a row for each matrix.
  void multiply(Machine&, const std::vector<Block>& blocks, Inputs, const void* bias, Activation,
                void* out) const;

  // Of the first matrix.
  void read_rows(Machine&, const std::vector<std::int32_t>& rows, const Array& out) const;

 private:
  void check_codes(Size panels);
  void multiply_codes(Machine&, const std::vector<Block>&, Inputs, const void* bias, Matmul) const;
  const void* bias_of(const void* biases, Size matrix) const;
  const char* input(Inputs x, Size row) const;
  std::vector<std::int32_t> order_of(Size matrix) const;
  void copy_inputs(Machine&, Inputs, Size rows, float* to) const;
  void quantize_inputs(Machine&, const std::vector<Block>&, Inputs, const IntFormat&,
                       QuantizedStrip*) const;
  void decode_row(const Machine&, Size row, float* to) const;
  void dequantize_row(const Machine&, Size row, const std::int32_t* order, float* to) const;

  Array packed_;
  OptionalArray scales_, order_, factors_, codebooks_, tables_;
  Type type_;
  Size width_, inputs_;
  bool gated_;
  IntFormat format_{};
  CodeFormat codes_{};
};

}  // namespace vllm
