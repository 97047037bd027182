// Ops that carry a state: the causal convolution, the gated delta rule and Mamba-2's scan.

#include "ops.h"
#include "spans.h"

namespace vllm {

Call convolve(Array out, Rows x, Array weight, OptionalArray bias, Array state, Array words,
              Array count, Activation activation) {
  constexpr Size kChannels = 512;  // In a task.
  out.expect_rows("The output");
  const Size tokens = out.shape[0], channels = out.columns();
  x.expect("The input", out.type, {tokens, channels});
  weight.expect("The weight", out.type, {kAny, channels});
  const Size width = weight.shape[0];
  require(width >= 2 && width <= kMaxTaps, "A convolution's width must be from 2 to 16.");
  if (bias) bias->expect("The bias", out.type, {channels});
  state.expect("The state", out.type, {kAny, width - 1, channels});
  const Spans staged(words, count, tokens, state.shape[0]);
  return {[=](Machine& machine) {
    const auto spans = staged.read();
    const Convolution job{
        .x = x.strided(), .weight = weight.data, .bias = data_of(bias), .state = state.data,
        .out = out.data, .channels = channels, .width = width, .activation = activation};
    const Size blocks = ceil_div(channels, kChannels);
    machine.pool.run(spans.size() * blocks, [&](Size task, int) {
      const Size first = task % blocks * kChannels;
      machine.kernels(out.type).convolve(job, spans[task / blocks], first,
                                         std::min(kChannels, channels - first));
    });
    clear_padding(out, spans);
  }};
}

// Checks what both forms of the delta rule take, and fills in that much of their job.
static DeltaRule delta_job(const Array& out, const Rows& qkv, const Rows& ba, Type ba_type,
                           const Array& state, Size key_heads) {
  out.expect_rows("The output");
  state.expect("The state", Type::f32, {kAny, kAny, kAny, kAny});
  const Size tokens = out.shape[0], heads = state.shape[1];
  const Size value_dim = state.shape[2], key_dim = state.shape[3];
  require(key_heads > 0 && key_heads <= heads && heads % key_heads == 0, "Value heads must share key heads evenly.");
  require(key_dim > 0 && key_dim % 16 == 0 && value_dim % kDeltaRows == 0,
          "A key's size must be a multiple of 16, and a value's of 4.");
  out.expect("The output", out.type, {tokens, heads * value_dim});
  qkv.expect("The input", out.type, {tokens, 2 * key_heads * key_dim + heads * value_dim});
  ba.expect("b and a", ba_type, {tokens, 2 * heads});
  return {.qkv = qkv.strided(), .gate = {}, .ba = ba.strided(), .gains = nullptr, .A = nullptr,
          .dt_bias = nullptr, .state = state.as<float>(), .out = out.data, .key_heads = key_heads,
          .value_heads = heads, .key_dim = key_dim, .value_dim = value_dim, .eps = 0};
}

// `inputs` are the arrays that `job` points to, which the call keeps alive.
static Call delta_call(DeltaRule job, Array out, Spans staged, std::vector<Array> inputs) {
  return {[job, out, staged, inputs](Machine& machine) {
    const auto spans = staged.read();
    const Size heads = job.value_heads, room = kStateTokens * (2 * job.key_dim + job.value_dim);
    const Scratch<float> scratch(machine.pool.threads() * room);
    machine.pool.run(spans.size() * heads, [&](Size task, int thread) {
      machine.kernels(out.type).delta_rule(job, spans[task / heads], task % heads,
                                           scratch.get() + thread * room);
    });
    clear_padding(out, spans);
  }};
}

Call delta_rule(Array out, Rows qkv, Rows gate, Rows ba, Array A, Array dt_bias, Array gains,
                Array state, Array words, Array count, Size key_heads, float eps) {
  DeltaRule job = delta_job(out, qkv, ba, out.type, state, key_heads);
  gate.expect("The gate", out.type, {out.shape[0], out.shape[1]});
  A.expect("A", Type::f32, {job.value_heads});
  dt_bias.expect("dt_bias", Type::f32, {job.value_heads});
  gains.expect("The gains", out.type, {job.value_dim});
  job.gate = gate.strided(), job.gains = gains.data, job.eps = eps;
  job.A = A.as<float>(), job.dt_bias = dt_bias.as<float>();
  const Spans staged(words, count, out.shape[0], state.shape[0]);
  return delta_call(job, out, staged, {qkv, gate, ba, A, dt_bias, gains, state});
}

Call delta_scan(Array out, Rows qkv, Rows rates, Array state, Array words, Array count,
                Size key_heads) {
  const DeltaRule job = delta_job(out, qkv, rates, Type::f32, state, key_heads);
  const Spans staged(words, count, out.shape[0], state.shape[0]);
  return delta_call(job, out, staged, {qkv, rates, state});
}

Call ssd(Array out, Rows x, Rows dt, Rows B, Rows C, Array A, Array D, Array dt_bias, Array state,
         Array words, Array count, float least_step, float greatest_step) {
  out.expect_rows("The output");
  state.expect("The state", Type::f32, {kAny, kAny, kAny, kAny});
  const Size tokens = out.shape[0], heads = state.shape[1];
  const Size head_dim = state.shape[2], size = state.shape[3];
  const Size groups = size ? B.columns() / size : 0;
  require(groups > 0 && heads % groups == 0, "Heads must share the groups of B evenly.");
  out.expect("The output", out.type, {tokens, heads * head_dim});
  x.expect("The input", out.type, {tokens, heads * head_dim});
  dt.expect("dt", out.type, {tokens, heads});
  B.expect("B", out.type, {tokens, groups * size});
  C.expect("C", out.type, {tokens, groups * size});
  A.expect("A", Type::f32, {heads});
  D.expect("D", Type::f32, {heads});
  dt_bias.expect("dt_bias", Type::f32, {heads});
  const Spans staged(words, count, tokens, state.shape[0]);
  return {[=](Machine& machine) {
    const auto spans = staged.read();
    const Ssd job{
        .x = x.strided(), .dt = dt.strided(), .B = B.strided(), .C = C.strided(),
        .A = A.as<float>(), .D = D.as<float>(), .dt_bias = dt_bias.as<float>(),
        .state = state.as<float>(), .out = out.data,
        .heads = heads, .heads_per_group = heads / groups, .head_dim = head_dim, .size = size,
        .least_step = least_step, .greatest_step = greatest_step};
    const Size room = kStateTokens * (head_dim + 2 * size);
    const Scratch<float> scratch(machine.pool.threads() * room);
    machine.pool.run(spans.size() * heads, [&](Size task, int thread) {
      machine.kernels(out.type).ssd(job, spans[task / heads], task % heads,
                                    scratch.get() + thread * room);
    });
    clear_padding(out, spans);
  }};
}

}  // namespace vllm
