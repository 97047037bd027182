// A mixture of experts. A token's results are added in the order of its experts' numbers.

#include <cmath>
#include <span>

#include "packed.h"

namespace vllm {
namespace {

constexpr Size kWaveRows = 1024;  // Bounds the memory between the two projections.

void to_scores(float* logits, Size size, bool sigmoid) {
  const float top = *std::max_element(logits, logits + size);
  float total = 0;
  for (float& x : std::span(logits, size)) {
    total += x = sigmoid ? 1 / (1 + std::exp(-x)) : std::exp(x - top);
  }
  for (float& x : std::span(logits, sigmoid ? 0 : size)) x /= total;
}

struct Groups {
  Size count, best, leaders;

  void mask_other_groups(float* biased, Size experts, float* group_scores,
                         std::int32_t* order) const {
    const Size members = experts / count;
    for (Size group = 0; group < count; group++) {
      top_k_order(biased + group * members, members, leaders, order);
      group_scores[group] = 0;
      for (Size i = 0; i < leaders; i++) group_scores[group] += biased[group * members + order[i]];
    }
    top_k_order(group_scores, count, best, order);
    for (Size i = best; i < count; i++) std::fill_n(biased + order[i] * members, members, -INFINITY);
  }
};

}  // namespace

Call route(Array ids, Array shares, Array x, Array weight, OptionalArray bias, OptionalArray count,
           bool sigmoid, bool normalize, float scale, int groups, int top_groups, int leaders,
           OptionalArray logit_bias, OptionalArray factors) {
  weight.expect_rows("The weight");
  ids.expect("The experts' numbers", Type::i32, {kAny, kAny});
  const Size experts = weight.shape[0], size = weight.columns();
  const Size tokens = ids.shape[0], top_k = ids.columns();
  x.expect("The input", weight.type, {tokens, size});
  shares.expect("The shares", Type::f32, {tokens, top_k});
  if (bias) bias->expect("The bias", Type::f32, {experts});
  if (logit_bias) logit_bias->expect("The logits' bias", Type::f32, {experts});
  if (factors) factors->expect("The experts' scales", Type::f32, {experts});
  if (count) count->expect("The count of tokens", Type::i32, {1});
  check_index("top_k", top_k, 1, experts + 1);
  require(groups > 0 && experts % groups == 0, "The experts must form equal groups.");
  check_index("top_groups", top_groups, 1, Size(groups) + 1);
  if (top_groups < groups) check_index("group_leaders", leaders, 1, experts / groups + 1);
  return {[=](Machine& machine) {
    const Size real = count ? std::clamp<Size>(*count->as<std::int32_t>(), 0, tokens) : tokens;
    Scratch<float> logits(real * experts), floats(machine.pool.threads() * 2 * experts);
    Scratch<std::int32_t> orders(machine.pool.threads() * experts);
    machine.for_rows(real * experts, size, [&](Size i) {
      logits.get()[i] = machine.kernels(x.type).dot(x.row(i / experts), weight.row(i % experts),
                                                    size);
    });
    machine.pool.run(real, [&](Size token, int thread) {
      float *scores = logits.get() + token * experts, *biased = floats.get() + thread * 2 * experts;
      std::int32_t* order = orders.get() + thread * experts;
      for (Size i = 0; logit_bias && i < experts; i++) scores[i] += logit_bias->as<float>()[i];
      to_scores(scores, experts, sigmoid);
      for (Size i = 0; i < experts; i++) biased[i] = scores[i] + (bias ? bias->as<float>()[i] : 0);
      if (top_groups < groups) {
        Groups{groups, top_groups, leaders}.mask_other_groups(biased, experts, biased + experts,
                                                              order);
      }
      top_k_order(biased, experts, top_k, order);
      float total = 1e-20f;
      for (Size i = 0; i < top_k; i++) total += scores[order[i]];
      for (Size i = 0; i < top_k; i++) {
        ids.as<std::int32_t>()[token * top_k + i] = order[i];
        const float factor = factors ? factors->as<float>()[order[i]] * scale : scale;
        shares.as<float>()[token * top_k + i] = scores[order[i]] / (normalize ? total : 1) * factor;
      }
    });
    std::fill_n(ids.as<std::int32_t>() + real * top_k, (tokens - real) * top_k, -1);
    std::fill_n(shares.as<float>() + real * top_k, (tokens - real) * top_k, 0);
  }};
}

Call run_experts(Array out, Array x, Array ids, Array shares, OptionalArray addend, Packed gate_up,
                 Packed down, Size inner, Activation activation, bool gated,
                 OptionalArray gate_up_bias, OptionalArray down_bias) {
  out.expect_rows("The output");
  const Size tokens = out.shape[0], size = out.columns();
  const Stack gate_up_proj(gate_up, out.type, inner, size, gated);
  const Stack down_proj(down, out.type, size, inner, false);
  const Size experts = gate_up_proj.matrices();
  require(down_proj.matrices() == experts, "Both projections must have the same experts.");
  if (gate_up_bias) gate_up_bias->expect("A bias", out.type, {experts, (1 + gated) * inner});
  if (down_bias) down_bias->expect("A bias", out.type, {experts, size});
  x.expect("The input", out.type, {tokens, size});
  ids.expect("The experts' numbers", Type::i32, {tokens, kAny});
  const Size top_k = ids.columns();
  shares.expect("The shares", Type::f32, {tokens, top_k});
  if (addend) addend->expect("The addend", out.type, {tokens, size});
  return {[=](Machine& machine) {
    const Kernels& kernels = machine.kernels(x.type);
    const auto chosen = ids.indices("An expert's number", -1, experts);
    std::vector<Size> places;  // In `ids`, by expert.
    for (std::size_t i = 0; i < chosen.size(); i++) {
      if (chosen[i] >= 0) places.push_back(i);
    }
    std::stable_sort(places.begin(), places.end(),
                     [&](Size a, Size b) { return chosen[a] < chosen[b]; });

    const Size item = x.itemsize(), most = std::min<Size>(places.size(), kWaveRows);
    Scratch<float> totals(tokens * size);
    Scratch<char> hidden(most * inner * item), results(most * size * item);
    machine.for_rows(tokens, size, [&](Size token) {
      float* total = totals.get() + token * size;
      if (addend) return kernels.to_float(addend->row(token), total, size);
      std::fill_n(total, size, 0);
    });
    for (std::size_t done = 0; done < places.size(); done += most) {
      const Size rows = std::min<Size>(most, places.size() - done), *wave = places.data() + done;
      std::vector<Block> blocks;
      std::vector<Size> picks;
      for (Size i = 0; i < rows; blocks.back().rows++, i++) {
        picks.push_back(wave[i] / top_k);
        if (i == 0 || blocks.back().matrix != chosen[wave[i]] || blocks.back().rows == kBlockRows) {
          blocks.push_back({chosen[wave[i]], i, 0});
        }
      }
      gate_up_proj.multiply(machine, blocks, {x.data, picks.data()}, data_of(gate_up_bias),
                            activation, hidden.get());
      down_proj.multiply(machine, blocks, {hidden.get()}, data_of(down_bias), Activation::none,
                         results.get());
      constexpr Size kColumns = 512;  // A token may be in many rows, so threads take columns.
      machine.for_rows(ceil_div(size, kColumns), rows * kColumns, [&](Size part) {
        const Size first = part * kColumns, count = std::min(kColumns, size - first);
        for (Size i = 0; i < rows; i++) {
          kernels.add_scaled(results.get() + (i * size + first) * item, shares.as<float>()[wave[i]],
                             totals.get() + picks[i] * size + first, count);
        }
      });
    }
    machine.for_rows(tokens, size, [&](Size token) {
      kernels.from_float(totals.get() + token * size, out.row(token), size);
    });
  }};
}

}  // namespace vllm
