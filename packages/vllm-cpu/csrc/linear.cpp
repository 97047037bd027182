// Packs weights, and runs a linear layer.

#include <cstring>

#include "packed.h"

namespace vllm {
namespace {

Size output_width(const Array& weight, bool gated) {
  weight.expect_rows("The weight");
  require(!gated || weight.shape[0] % 2 == 0, "A gated weight must have an even number of rows.");
  return weight.shape[0] / (gated ? 2 : 1);
}

// A unit is one output's part of a step. A null row is padding.
template <class Unit>
void pack_panel(Unit* to, const char* const (&rows)[kPanel], Size row_bytes) {
  constexpr Size kUnit = sizeof(Unit), kRun = 16;
  const Size whole = row_bytes / kUnit;
  for (Size first = 0; first < whole; first += kRun) {
    for (Size column = 0; column < kPanel; column++) {
      const char* row = rows[column];
      for (Size step = first; step < std::min(whole, first + kRun); step++) {
        Unit unit = 0;
        if (row) std::memcpy(&unit, row + step * kUnit, kUnit);
        std::memcpy(to + step * kPanel + column, &unit, kUnit);
      }
    }
  }
  for (Size column = 0; row_bytes % kUnit && column < kPanel; column++) {
    Unit unit = 0;
    if (rows[column]) std::memcpy(&unit, rows[column] + whole * kUnit, row_bytes % kUnit);
    std::memcpy(to + whole * kPanel + column, &unit, kUnit);
  }
}

// Each loop over a panel's columns becomes vector instructions.
void split_strip(std::uint32_t* words, Size bits) {
  std::uint32_t stream[9][kPanel] = {}, planes[8][kPanel] = {}, values[kPanel];
  std::memcpy(stream, words, bits * sizeof stream[0]);
  auto deposit = [&](Size input, Size first, Size width) {
    const auto [word, place] = place_in_plane(input, width);
    const std::uint32_t down = first, mask = (1 << width) - 1, up = place;
    for (Size i = 0; i < kPanel; i++) planes[first + word][i] |= (values[i] >> down & mask) << up;
  };
  for (Size input = 0, low = kLowPlane[bits]; input < kStrip; input++) {
    const std::uint32_t word = input * bits / 32, shift = input * bits % 32;
    for (Size i = 0; i < kPanel; i++) {
      values[i] = stream[word][i] >> shift | stream[word + 1][i] << 1 << (31 - shift);
    }
    deposit(input, 0, low);
    if (bits > low) deposit(input, low, bits - low);
  }
  std::memcpy(words, planes, bits * sizeof planes[0]);
}

}  // namespace

std::array<Size, 3> packed_shape(const Machine& machine, Array weight, bool gated) {
  const Size width = output_width(weight, gated), depth = machine.kernels(weight.type).depth;
  return {count_panels(width, gated), ceil_div(weight.columns(), depth), kPanel * depth};
}

Call pack(Array out, Array weight, bool gated) {
  const Size width = output_width(weight, gated), span = gated ? kPanel / 2 : kPanel;
  const Size depth = depth_of(out), unit = depth * out.itemsize();
  out.expect("The packed weight", weight.type,
             {count_panels(width, gated), ceil_div(weight.columns(), depth), kPanel * depth});
  return {[=](Machine& machine) {
    machine.pool.run(out.shape[0], [&](Size panel, int) {
      const char* rows[kPanel];
      for (Size column = 0; column < kPanel; column++) {
        const Size output = panel * span + column % span;
        rows[column] = output < width ? weight.row(column / span * width + output) : nullptr;
      }
      char* to = out.row(panel * out.shape[1]);
      const Size bytes = weight.columns() * weight.itemsize();
      if (unit == 4) {
        pack_panel(reinterpret_cast<std::uint32_t*>(to), rows, bytes);
      } else {
        pack_panel(reinterpret_cast<std::uint16_t*>(to), rows, bytes);
      }
    });
  }};
}

Call split_planes(Array packed) {
  const Size bits = bits_of(packed);
  packed.expect("The packed weight", Type::i32, {kAny, kAny, kAny, bits * kPanel});
  return {[=](Machine& machine) {
    if (bits == 8) return;  // A stream of bytes is its own plane.
    const Size strips = packed.shape[0] * packed.shape[1] * packed.shape[2];
    machine.for_rows(strips, packed.columns(), [&](Size strip) {
      split_strip(reinterpret_cast<std::uint32_t*>(packed.row(strip)), bits);
    });
  }};
}

Call unpack_rows(Array out, Packed packed, Array index, Size count) {
  out.expect_rows("The output");
  index.expect("The index", Type::i32, {out.shape[0]});
  const Stack stack(packed, out.type, count, out.columns(), false);
  return {[=](Machine& machine) {
    stack.read_rows(machine, index.indices("An index", 0, count), out);
  }};
}

Call linear(Array out, Array x, Packed packed, OptionalArray bias, Size inputs,
            Activation activation, bool gated) {
  out.expect_rows("The output");
  const Size rows = out.shape[0], width = out.columns();
  const Stack stack(packed, out.type, width, inputs, gated);
  x.expect("The input", out.type, {rows, inputs});
  if (bias) bias->expect("The bias", out.type, {gated ? 2 * width : width});
  return {[=](Machine& machine) {
    // A narrow layer is also split by tokens, so that every thread has several tasks.
    const Size wanted = ceil_div(8 * machine.pool.threads(), count_panels(width, gated));
    const Size count = std::max(ceil_div(rows, kBlockRows), std::min(wanted, rows / 48));
    std::vector<Block> blocks;
    for (Size i = 0; i < count; i++) {
      blocks.push_back({0, rows * i / count, rows * (i + 1) / count - rows * i / count});
    }
    stack.multiply(machine, blocks, {x.data}, data_of(bias), activation, out.data);
  }};
}

}  // namespace vllm
