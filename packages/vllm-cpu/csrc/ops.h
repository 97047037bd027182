// Ops. Each checks shapes and types, and returns a call that holds on to its arrays.
//
// A call may run many times, on new contents. So it checks indices as it runs, on a copy of its own.
#pragma once

#include <array>
#include <functional>

#include "array.h"
#include "pool.h"

namespace vllm {

// Those that this machine has, best first.
std::vector<std::string> instruction_sets();

class Machine {
 public:
  Machine(const std::string& instruction_set, int threads, std::vector<int> cpus);

  // Of a floating type.
  const Kernels& kernels(Type type) const { return kernels_[int(type)]; }

  // Calls `body(row)`, on enough rows of `width` at a time to be worth waking a thread for.
  template <class Body>
  void for_rows(Size rows, Size width, const Body& body) {
    const Size grain = ceil_div(8192, width);
    pool.run(ceil_div(rows, grain), [&](Size task, int) {
      for (Size row = task * grain; row < std::min(rows, (task + 1) * grain); row++) body(row);
    });
  }

  Pool pool;

 private:
  const Kernels* kernels_ = nullptr;
};

struct Call {
  std::function<void(Machine&)> run;
};

// Matrices as `pack` left them. They are integers if they have `scales`, and FP4 if they also have
// `factors`, or indices if they have `levels`. A matrix's column `i` takes the input `order[i]`.
// With `codebooks`, `tables` and `factors` instead, they are codes.
struct Packed {
  Array panels;
  OptionalArray scales, order, factors, levels, codebooks, tables;
};

// linear.cpp. Packed weights suit only the instruction set that packed them.
std::array<Size, 3> packed_shape(const Machine&, Array weight, bool gated);
Call pack(Array out, Array weight, bool gated);
// For integers that were packed as streams of bits. It works in place.
Call split_planes(Array packed);
Call unpack_rows(Array out, Packed, Array index, Size count);
Call linear(Array out, Array x, Packed, OptionalArray bias, Size inputs, Activation, bool gated);

// experts.cpp
Call route(Array ids, Array shares, Array x, Array weight, OptionalArray bias, OptionalArray count,
           bool sigmoid, bool normalize, float scale, int groups, int top_groups, int leaders,
           OptionalArray logit_bias, OptionalArray factors);
Call run_experts(Array out, Array x, Array ids, Array shares, OptionalArray addend, Packed gate_up,
                 Packed down, Size inner, Activation, bool gated, OptionalArray gate_up_bias,
                 OptionalArray down_bias);

// lora.cpp. `tiles` holds each one's slot, first place in `order` and count of tokens.
Call add_lora(Array out, Array x, Array down, Array up, Array ranks, Array order, Array tiles,
              std::vector<Size> parts, bool lookup);

// rows.cpp
Call scale(Array out, Array x, float factor);
Call fill_pending(Array out, Array token_ids, Array latest);
Call gather(Array out, Array table, Array index);
Call activate(Array out, Array x, Activation, bool gated);
Call norm(Array out, Array x, OptionalArray residual, Array weight, OptionalArray bias, float eps,
          bool centered);

// gates.cpp
Call sigmoid_gate(Array out, Rows x, Rows gate);
Call multiply(Rows x, Rows factors, OptionalArray index);
Call split_gates(Array rest, Array gates, Rows x, Size head_dim);
Call gated_norm(Array out, Rows x, Rows gate, Array weight, Size group, float eps, bool gate_first);

// state.cpp. `spans` and `count` are a StateLayout's tensors.
Call convolve(Array out, Rows x, Array weight, OptionalArray bias, Array state, Array spans,
              Array count, Activation);
Call delta_rule(Array out, Rows qkv, Rows gate, Rows ba, Array A, Array dt_bias, Array gains,
                Array state, Array spans, Array count, Size key_heads, float eps);
Call delta_scan(Array out, Rows qkv, Rows rates, Array state, Array spans, Array count,
                Size key_heads);
Call ssd(Array out, Rows x, Rows dt, Rows B, Rows C, Array A, Array D, Array dt_bias, Array state,
         Array spans, Array count, float least_step, float greatest_step);

// attention.cpp. `requests` holds each one's row in `table`, first position and count of tokens.
Call attend(Array out, Array qkv, Array cache, Array requests, Array table, OptionalArray rope,
            OptionalArray q_norm, OptionalArray k_norm, OptionalArray cache_scales,
            OptionalArray sinks, OptionalArray bias, OptionalArray slopes, int heads, int head_dim,
            float scale, float eps, std::optional<int> window, float soft_cap, bool interleaved,
            bool bidirectional, bool chunked, bool value_norm, OptionalArray rope_rows);

// sampling.cpp
Call penalize(Array logits, Array index, Array seen, Array rows, Array penalties);
Call mask(Array logits, Array index, Array masks);
Call cutoff(Array out, Array logits, Array temperature, Array top_k, Array top_p, Array min_p);
Call sample(Array out, Array logits, Array temperature, Array keys, OptionalArray cutoff);
Call score(Array totals, Array ranks, Array logits, Array tokens);
Call likeliest(Array out, Array logits);

// Puts the places of the `count` greatest values first in `order`, which holds `size`. The lowest
// place wins a tie, and NaN becomes minus infinity.
void top_k_order(float* values, Size size, Size count, std::int32_t* order);

}  // namespace vllm
