// Checks packed weights, brings inputs into the form that they take, and shares out the matmul.

#include "packed.h"

#include <cstring>

namespace vllm {

Size bits_of(const Array& packed) {
  const Size bits = packed.columns() / kPanel;
  require(bits >= 2 && bits <= 8 && bits != 7, "Integer weights must have 2 to 6 bits, or 8.");
  return bits;
}

Stack::Stack(const Packed& parts, Type type, Size width, Size inputs, bool gated)
    : packed_(parts.panels), scales_(parts.scales), order_(parts.order), factors_(parts.factors),
      codebooks_(parts.codebooks), tables_(parts.tables), type_(type), width_(width),
      inputs_(inputs), gated_(gated) {
  const auto& [packed, scales, order, factors, levels, codebooks, tables] = parts;
  check_index("The count of inputs", inputs, 1, kMaxExtent);
  check_index("The count of outputs", width, 1, kMaxExtent);
  const Size panels = count_panels(width, gated), depth = depth_of(packed);
  require(matrices() > 0, "The packed weight must hold a matrix.");
  if (codebooks || tables) {
    require(codebooks && tables && factors && !scales && !order && !levels,
            "Codes must have codebooks, tables and factors, and nothing else.");
    check_codes(panels);
    return;
  }
  if (!scales) {
    require(!order && !factors && !levels,
            "Only weights with scales may have an order, factors or levels.");
    packed.expect("The packed weight", type,
                  {kAny, panels, ceil_div(inputs, depth), kPanel * depth});
    return;
  }
  const Size bits = bits_of(packed), strips = ceil_div(inputs, kStrip);
  packed.expect("The packed weight", Type::i32, {kAny, panels, strips, bits * kPanel});
  const bool offsets = scales->columns() == 2 * kPanel;
  scales->expect("The scales", scales->type == Type::f32 ? Type::f32 : Type::f16,
                 {matrices(), panels, kAny, (1 + offsets) * kPanel});
  if (order) order->expect("The order", Type::i32, {matrices(), inputs});
  if (factors) factors->expect("The factors", Type::f32, {matrices(), panels, kPanel});
  require(!factors || (bits == 4 && !offsets), "FP4 weights must have 4 bits, and no offsets.");
  const Size groups = scales->shape[2];
  require(groups == 1 || (groups > 1 && inputs % (groups * kStrip / 2) == 0),
          "The inputs must form one group, or equal groups of a multiple of 16.");
  format_ = {.bits = bits, .strips = strips, .groups = groups,
             .group = groups == 1 ? strips * kStrip : inputs / groups,
             .scale_type = scales->type, .offsets = offsets, .terms = type == Type::f32 ? 2 : 1,
             .factors = factors ? factors->as<float>() : nullptr, .lookup = bool(levels)};
  if (!levels) return;
  require(bits == 4 && !factors, "Weights with levels must have 4 bits, and no factors.");
  levels->expect("The levels", Type::i32, {matrices(), 16});
  for (Size i = 0; i < 16; i++) {  // All matrices have the first one's.
    const std::uint8_t level = levels->as<std::uint32_t>()[i] + 128;
    format_.levels[0][i] = level, format_.levels[1][i] = level / 16, format_.levels[2][i] = level % 16;
  }
}

void Stack::check_codes(Size panels) {
  require(codebooks_->ndim == 4, "The codebooks must have 4 axes.");
  const auto [tables, books, entries, _] = codebooks_->shape;
  require(books == 1 || books == 2 || books == 4 || books == 8, "There must be 1, 2, 4 or 8 books.");
  require(entries >= 256 && entries <= 65536 && (entries & (entries - 1)) == 0,
          "A book's entries must be a power of two from 256 to 65536.");
  require(tables > 0 && tables % matrices() == 0, "Each matrix must have as many tables.");
  codebooks_->expect("The codebooks", entries == 256 ? Type::f32 : type_, {kAny, kAny, kAny, kEntry});
  const Size words = entries == 256 ? books : 2 * books;
  packed_.expect("The packed weight", Type::i32,
                 {kAny, panels, ceil_div(inputs_, kStrip), words * kPanel});
  tables_->expect("The tables", Type::i32, {matrices(), panels, kPanel});
  factors_->expect("The factors", Type::f32, {matrices(), panels, kPanel});
  codes_ = {.words = words, .books = books, .entries = entries, .table_count = tables / matrices(),
            .codebooks = codebooks_->data, .tables = tables_->as<std::int32_t>(),
            .factors = factors_->as<float>()};
}

const void* Stack::bias_of(const void* biases, Size matrix) const {
  const Size before = matrix * width_ * (1 + gated_) * size_of(type_);
  return biases ? static_cast<const char*>(biases) + before : nullptr;
}

const char* Stack::input(Inputs x, Size row) const {
  return x.data + (x.picks ? x.picks[row] : row) * inputs_ * size_of(type_);
}

// Empty if there is none.
std::vector<std::int32_t> Stack::order_of(Size matrix) const {
  if (!order_) return {};
  return Array{{}, order_->row(matrix), Type::i32, 1, {inputs_}}.indices("A column", 0, inputs_);
}

// Each step reads four bytes of a row.
void Stack::copy_inputs(Machine& machine, Inputs x, Size rows, float* all) const {
  const Kernels& kernels = machine.kernels(type_);
  const Size steps = packed_.shape[2];
  machine.for_rows(rows, inputs_, [&](Size row) {
    float* to = all + row * steps;
    if (kernels.depth == 1) return kernels.to_float(input(x, row), to, inputs_);
    to[steps - 1] = 0;
    std::memcpy(to, input(x, row), inputs_ * size_of(type_));
  });
}

void Stack::quantize_inputs(Machine& machine, const std::vector<Block>& blocks, Inputs x,
                         const IntFormat& format, QuantizedStrip* out) const {
  const Kernels& kernels = machine.kernels(type_);
  std::vector<std::vector<std::int32_t>> orders;
  std::vector<Size> owners;  // Each row's place in `orders`.
  for (Size i = 0; order_ && i < Size(blocks.size()); i++) {
    orders.push_back(order_of(blocks[i].matrix));
    owners.insert(owners.end(), blocks[i].rows, i);
  }
  // Threads that took neighbouring rows would write to the same cache lines.
  const Size padded = format.strips * kStrip, grain = format.rows > 64 ? 16 : 4;
  Scratch<float> scratch(machine.pool.threads() * 2 * padded);
  machine.pool.run(ceil_div(format.rows, grain), [&](Size task, int thread) {
    float *floats = scratch.get() + thread * 2 * padded, *unordered = floats + padded;
    for (Size row = task * grain; row < std::min(format.rows, (task + 1) * grain); row++) {
      kernels.to_float(input(x, row), order_ ? unordered : floats, inputs_);
      if (order_) {
        const std::int32_t* order = orders[owners[row]].data();
        for (Size i = 0; i < inputs_; i++) floats[i] = unordered[order[i]];
      }
      std::fill(floats + inputs_, floats + padded, 0);
      for (Size term = 0; term < format.terms; term++) {
        kernels.quantize_inputs(format, floats, out + term * format.strips * format.rows + row);
      }
    }
  });
}

void Stack::multiply_codes(Machine& machine, const std::vector<Block>& blocks, Inputs x,
                           const void* bias, Matmul shared) const {
  const Kernels& kernels = machine.kernels(type_);
  const Size rows = blocks.back().first + blocks.back().rows;
  const Size panels = packed_.shape[1], padded = shared.steps * kStrip;
  const Scratch<float> operands(rows * padded);
  shared.x = operands.get();
  machine.for_rows(rows, inputs_, [&](Size row) {
    float* to = operands.get() + row * padded;
    kernels.to_float(input(x, row), to, inputs_);
    std::fill(to + inputs_, to + padded, 0);
  });
  machine.pool.run(blocks.size() * panels, [&](Size task, int) {
    const auto [matrix, first, count] = blocks[task / panels];
    CodeFormat format = codes_;
    format.codebooks = codebooks_->row(matrix * format.table_count * format.books * format.entries);
    format.tables += matrix * panels * kPanel, format.factors += matrix * panels * kPanel;
    Matmul matmul = shared;
    matmul.weights = packed_.row(matrix * panels * matmul.steps);
    matmul.bias = bias_of(bias, matrix), matmul.codes = &format;
    kernels.codebook_linear(matmul, task % panels, first, count);
  });
}

void Stack::multiply(Machine& machine, const std::vector<Block>& blocks, Inputs x, const void* bias,
                     Activation activation, void* out) const {
  if (blocks.empty()) return;
  const Kernels& kernels = machine.kernels(type_);
  const Size rows = blocks.back().first + blocks.back().rows;
  const Size panels = packed_.shape[1], steps = packed_.shape[2];
  if (codebooks_) {
    return multiply_codes(
        machine, blocks, x, bias,
        {.out = out, .steps = steps, .width = width_, .activation = activation, .gated = gated_});
  }
  require(scales_ || depth_of(packed_) == kernels.depth,
          "The weight was packed for another instruction set.");
  const bool ready = !scales_ && !x.picks && steps * 4 == inputs_ * size_of(type_);
  const Size step_bytes = scales_ ? format_.terms * sizeof(QuantizedStrip) : 4;
  const Scratch<char> operands(ready ? 0 : rows * steps * step_bytes);
  IntFormat shared = format_;
  shared.rows = rows;
  if (scales_) {
    quantize_inputs(machine, blocks, x, shared, reinterpret_cast<QuantizedStrip*>(operands.get()));
  } else if (!ready) {
    copy_inputs(machine, x, rows, reinterpret_cast<float*>(operands.get()));
  }
  machine.pool.run(blocks.size() * panels, [&](Size task, int) {
    const Block& block = blocks[task / panels];
    IntFormat format = shared;
    if (scales_) format.scales = scales_->row(block.matrix * panels * format.groups);
    if (factors_) format.factors += block.matrix * panels * kPanel;
    const Matmul matmul{
        .x = ready ? x.data : operands.get(), .weights = packed_.row(block.matrix * panels * steps),
        .bias = bias_of(bias, block.matrix), .out = out,
        .steps = steps, .width = width_, .activation = activation, .gated = gated_,
        .integers = &format,
    };
    (scales_ ? kernels.integer_linear : kernels.linear)(matmul, task % panels, block.first,
                                                        block.rows);
  });
}

// `to` has room for whole strips.
void Stack::decode_row(const Machine& machine, Size row, float* to) const {
  const Size strips = packed_.shape[2];
  const auto* words = reinterpret_cast<std::uint32_t*>(packed_.row(row / kPanel * strips));
  machine.kernels(type_).decode_codes(codes_, words + row % kPanel, codes_.tables[row], strips, to);
  for (Size i = 0; i < inputs_; i++) to[i] *= codes_.factors[row];
}

void Stack::dequantize_row(const Machine& machine, Size row, const std::int32_t* order,
                       float* to) const {
  const Size panel = row / kPanel, column = row % kPanel, bits = format_.bits;
  const Size low = kLowPlane[bits], item = scales_->itemsize();
  const auto to_float = machine.kernels(scales_->type).to_float;
  for (Size group = 0; group < format_.groups; group++) {
    const char* line = scales_->row(panel * format_.groups + group) + column * item;
    float scale, offset = 0;
    to_float(line, &scale, 1);
    if (format_.offsets) to_float(line + kPanel * item, &offset, 1);
    for (Size i = group * format_.group; i < std::min(inputs_, (group + 1) * format_.group); i++) {
      const std::uint32_t* words = packed_.as<std::uint32_t>() + column +
                                   (panel * format_.strips + i / kStrip) * bits * kPanel;
      auto field = [&](Size first_word, Size width) -> int {
        const auto [word, shift] = place_in_plane(i % kStrip, width);
        return words[(first_word + word) * kPanel] >> shift & ((1 << width) - 1);
      };
      const int value = field(0, low) | (bits > low ? field(low, bits - low) << low : 0);
      const int level = format_.lookup ? format_.levels[0][value] - 128 : value - (1 << (bits - 1));
      to[order ? order[i] : i] =
          factors_ ? (kFp4Values[value] - kFp4Middle) * (scale * format_.factors[row])
                   : level * scale + offset;
    }
  }
}

void Stack::read_rows(Machine& machine, const std::vector<std::int32_t>& rows,
                      const Array& out) const {
  const auto order = order_of(0);
  const Size padded = scales_ || codebooks_ ? round_up(inputs_, kStrip) : 0;
  const Scratch<float> scratch(machine.pool.threads() * padded);
  machine.pool.run(rows.size(), [&](Size i, int thread) {
    auto copy = [&]<class T>(T* to) {
      const Size depth = depth_of(packed_);
      const T* from = packed_.as<T>() + rows[i] / kPanel * packed_.shape[2] * kPanel * depth +
                      rows[i] % kPanel * depth;
      for (Size j = 0; j < inputs_; j++) to[j] = from[(j & -depth) * kPanel + (j & (depth - 1))];
    };
    if (padded) {
      float* floats = scratch.get() + thread * padded;
      std::fill_n(floats, inputs_, 0);  // The order may leave some out.
      if (codebooks_) decode_row(machine, rows[i], floats);
      if (scales_) dequantize_row(machine, rows[i], order_ ? order.data() : nullptr, floats);
      machine.kernels(type_).from_float(floats, out.row(i), inputs_);
    } else if (out.itemsize() == 4) {
      copy(out.as<std::uint32_t>() + i * inputs_);
    } else {
      copy(out.as<std::uint16_t>() + i * inputs_);
    }
  });
}

}  // namespace vllm
