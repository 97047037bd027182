// Ops on logits. A task is a row.

#include <cmath>
#include <numeric>

#include "ops.h"

namespace vllm {
namespace {

constexpr float kLogitLimit = 1e30f;  // As vllm.api.LOGIT_LIMIT.

// Returns how many rows are edited.
Size expect_edits(const Array& logits, const Array& index) {
  logits.expect("The logits", Type::f32, {kAny, kAny});
  index.expect("The index", Type::i32, {kAny});
  return index.columns();
}

}  // namespace

Call penalize(Array logits, Array index, Array seen, Array rows, Array penalties) {
  const Size count = expect_edits(logits, index), size = logits.columns();
  seen.expect("The counts", Type::i32, {kAny, size});
  rows.expect("The rows", Type::i32, {count});
  penalties.expect("The penalties", Type::f32, {count, 3});
  return {[=](Machine& machine) {
    const auto places = index.indices("An index", 0, logits.shape[0]);
    const auto sources = rows.indices("A row", 0, seen.shape[0]);
    machine.pool.run(count, [&](Size i, int) {
      const float* amounts = penalties.as<float>() + 3 * i;
      const float repetition = amounts[0], frequency = amounts[1], presence = amounts[2];
      const std::int32_t* counts = seen.as<std::int32_t>() + sources[i] * size;
      float* row = logits.as<float>() + places[i] * size;
      for (Size token = 0; token < size; token++) {
        if (counts[token] <= 0) continue;
        float x = row[token];
        if (std::isfinite(x)) {
          x = std::clamp(x > 0 ? x / repetition : x * repetition, -kLogitLimit, kLogitLimit);
        }
        row[token] = x - frequency * (counts[token] >> 1) - presence * (counts[token] > 1);
      }
    });
  }};
}

Call mask(Array logits, Array index, Array masks) {
  const Size count = expect_edits(logits, index), size = logits.columns();
  masks.expect("The masks", Type::i32, {count, kAny});
  require(masks.columns() * 32 >= size, "The masks must have a bit for each token.");
  return {[=](Machine& machine) {
    const auto places = index.indices("An index", 0, logits.shape[0]);
    machine.pool.run(count, [&](Size i, int) {
      const std::uint32_t* bits = masks.as<std::uint32_t>() + i * masks.columns();
      float* row = logits.as<float>() + places[i] * size;
      for (Size token = 0; token < size; token++) {
        if (!(bits[token / 32] >> token % 32 & 1)) row[token] = -INFINITY;
      }
    });
  }};
}

Call cutoff(Array out, Array logits, Array temperature, Array top_k, Array top_p, Array min_p) {
  logits.expect_rows("The logits");
  const Size rows = logits.shape[0], size = logits.columns(), floats = 2 * round_up(size, 16);
  out.expect("The output", Type::f32, {rows});
  temperature.expect("The temperature", Type::f32, {rows});
  top_k.expect("top_k", Type::i32, {rows});
  top_p.expect("top_p", Type::f32, {rows});
  min_p.expect("min_p", Type::f32, {rows});
  return {[=](Machine& machine) {
    Scratch<float> scratch(machine.pool.threads() * floats);
    machine.pool.run(rows, [&](Size row, int thread) {
      const Filter filter{temperature.as<float>()[row], top_p.as<float>()[row],
                          min_p.as<float>()[row], top_k.as<std::int32_t>()[row]};
      out.as<float>()[row] = machine.kernels(logits.type).cutoff(
          logits.row(row), size, filter, scratch.get() + thread * floats);
    });
  }};
}

Call sample(Array out, Array logits, Array temperature, Array keys, OptionalArray cutoff) {
  logits.expect_rows("The logits");
  const Size rows = logits.shape[0];
  out.expect("The output", Type::i32, {2, rows});
  temperature.expect("The temperature", Type::f32, {rows});
  keys.expect("The keys", Type::i32, {rows, 2});
  if (cutoff) cutoff->expect("The cutoff", Type::f32, {rows});
  return {[=](Machine& machine) {
    machine.for_rows(rows, logits.columns(), [&](Size row) {
      const Sampled sampled = machine.kernels(logits.type).sample(
          logits.row(row), logits.columns(), temperature.as<float>()[row],
          cutoff ? cutoff->as<float>()[row] : -INFINITY, keys.as<std::int32_t>() + 2 * row);
      out.as<std::int32_t>()[row] = sampled.token;
      out.as<std::int32_t>()[rows + row] = std::int32_t(sampled.fault);
    });
  }};
}

Call score(Array totals, Array ranks, Array logits, Array tokens) {
  logits.expect_rows("The logits");
  const Size rows = logits.shape[0], size = logits.columns();
  tokens.expect("The tokens", Type::i32, {rows, kAny});
  const Size count = tokens.columns();
  totals.expect("The totals", Type::f32, {rows});
  ranks.expect("The ranks", Type::i32, {rows, count});
  return {[=](Machine& machine) {
    const Kernels& kernels = machine.kernels(logits.type);
    const auto ids = tokens.indices("A token", 0, size);
    machine.for_rows(rows, size, [&](Size row) {
      totals.as<float>()[row] = kernels.log_sum_exp(logits.row(row), size);
      for (Size i = row * count; i < (row + 1) * count; i++) {
        ranks.as<std::int32_t>()[i] = kernels.rank(logits.row(row), size, ids[i]);
      }
    });
  }};
}

void top_k_order(float* values, Size size, Size count, std::int32_t* order) {
  std::replace_if(values, values + size, [](float x) { return std::isnan(x); }, -INFINITY);
  std::iota(order, order + size, 0);
  std::partial_sort(order, order + count, order + size, [&](std::int32_t a, std::int32_t b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  });
}

Call likeliest(Array out, Array logits) {
  logits.expect_rows("The logits");
  const Size rows = logits.shape[0], size = logits.columns();
  out.expect("The output", Type::i32, {rows, kAny});
  const Size count = out.columns();
  check_index("The count of tokens", count, 0, size + 1);
  return {[=](Machine& machine) {
    Scratch<float> all_values(machine.pool.threads() * size);
    Scratch<std::int32_t> all_ids(machine.pool.threads() * size);
    machine.pool.run(count ? rows : 0, [&](Size row, int thread) {
      float* values = all_values.get() + thread * size;
      std::int32_t* ids = all_ids.get() + thread * size;
      machine.kernels(logits.type).to_float(logits.row(row), values, size);
      top_k_order(values, size, count, ids);
      std::copy_n(ids, count, out.as<std::int32_t>() + row * count);
    });
  }};
}

}  // namespace vllm
