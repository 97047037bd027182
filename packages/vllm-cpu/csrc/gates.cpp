// Ops that multiply a mixer's result by a gate.

#include <cstring>

#include "ops.h"

namespace vllm {

Call sigmoid_gate(Array out, Rows x, Rows gate) {
  out.expect_rows("The output");
  const Size rows = out.shape[0], size = out.columns();
  const bool shared = gate.columns() == 1;
  x.expect("The input", out.type, {rows, size});
  gate.expect("The gate", out.type, {rows, shared ? 1 : size});
  return {[=](Machine& machine) {
    machine.for_rows(rows, size, [&](Size row) {
      machine.kernels(out.type).multiply(x.row(row), gate.row(row), out.row(row), size, shared,
                                         true);
    });
  }};
}

Call multiply(Rows x, Rows factors, OptionalArray index) {
  x.expect_rows("The input");
  const Size rows = x.shape[0], size = x.columns();
  const bool shared = factors.columns() == 1;
  factors.expect("The factors", x.type, {index ? kAny : rows, shared ? 1 : size});
  if (index) index->expect("The index", Type::i32, {rows});
  return {[=](Machine& machine) {
    std::vector<std::int32_t> picks;
    if (index) picks = index->indices("An index", 0, factors.shape[0]);
    machine.for_rows(rows, size, [&](Size row) {
      machine.kernels(x.type).multiply(x.row(row), factors.row(index ? picks[row] : row),
                                       x.row(row), size, shared, false);
    });
  }};
}

Call split_gates(Array rest, Array gates, Rows x, Size head_dim) {
  rest.expect_rows("The output");
  gates.expect_rows("The gates");
  const Size rows = rest.shape[0], size = gates.columns();
  gates.expect("The gates", rest.type, {rows, size});
  require(head_dim > 0 && size % head_dim == 0 && size <= rest.columns(),
          "The gates must be whole heads, as many as the queries.");
  x.expect("The input", rest.type, {rows, rest.columns() + size});
  return {[=](Machine& machine) {
    const Size head = head_dim * x.itemsize(), queries = size * x.itemsize();  // In bytes.
    machine.for_rows(rows, x.columns(), [&](Size row) {
      for (Size at = 0; at < queries; at += head) {
        std::memmove(rest.row(row) + at, x.row(row) + 2 * at, head);
        std::memmove(gates.row(row) + at, x.row(row) + 2 * at + head, head);
      }
      std::memmove(rest.row(row) + queries, x.row(row) + 2 * queries,
                   rest.columns() * x.itemsize() - queries);
    });
  }};
}

Call gated_norm(Array out, Rows x, Rows gate, Array weight, Size group, float eps,
                bool gate_first) {
  out.expect_rows("The output");
  const Size rows = out.shape[0], size = out.columns();
  require(group > 0 && size % group == 0, "A norm's groups must divide its features.");
  x.expect("The input", out.type, {rows, size});
  gate.expect("The gate", out.type, {rows, size});
  const bool shared = weight.columns() == group;
  weight.expect("The weight", out.type, {shared ? group : size});
  return {[=](Machine& machine) {
    machine.for_rows(rows, size, [&](Size row) {
      for (Size at = 0; at < size * x.itemsize(); at += group * x.itemsize()) {
        machine.kernels(out.type).gated_norm(x.row(row) + at, gate.row(row) + at,
                                             weight.data + (shared ? 0 : at), out.row(row) + at,
                                             group, eps, gate_first);
      }
    });
  }};
}

}  // namespace vllm
