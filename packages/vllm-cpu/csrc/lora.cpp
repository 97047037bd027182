// Adds adapters' deltas to a layer's output. All adapters share two rounds of tasks.

#include <cstring>
#include <numeric>

#include "ops.h"

namespace vllm {
namespace {

constexpr Size kRankStep = 16;  // Factors are padded with zeros to a multiple of this.
constexpr Size kColumns = 512;  // Outputs in one task.

// Tokens that share an adapter.
struct Tile {
  Size slot, rank, count;
  const std::int32_t* tokens;
};

// A tile's share of one part: some of its ranks on the way down, or of the outputs on the way up.
struct Task {
  Tile tile;
  Size part, first, count;
};

// Leaves out those that have no adapter, or none for this layer.
std::vector<Tile> adapted_tiles(const Array& tiles, const Array& ranks, Size rank,
                                const std::vector<std::int32_t>& order) {
  const auto used = ranks.indices("A rank", 0, rank + 1);
  const auto values = tiles.indices("A tile's entry", -1, kMaxExtent);
  std::vector<Tile> found;
  for (std::size_t i = 0; i < values.size(); i += 3) {
    const Size slot = values[i], first = values[i + 1], count = values[i + 2];
    check_index("A slot", slot, -1, used.size());
    check_index("A tile's count", count, 0, order.size() + 1);
    check_index("A tile's place", first, 0, order.size() + 1 - count);
    if (slot < 0 || !count || !used[slot]) continue;
    found.push_back({slot, round_up(used[slot], kRankStep), count, order.data() + first});
  }
  return found;
}

}  // namespace

Call add_lora(Array out, Array x, Array down, Array up, Array ranks, Array order, Array tiles,
              std::vector<Size> parts, bool lookup) {
  out.expect_rows("The output");
  const Size tokens = out.shape[0], width = out.columns(), item = out.itemsize();
  for (Size part : parts) check_index("A part's width", part, 0, width + 1);
  require(std::reduce(parts.begin(), parts.end()) == width, "The parts must make up the output.");
  up.expect("The up factors", out.type, {kAny, width, kAny});
  const Size slots = up.shape[0], rank = up.columns(), inner = parts.size() * rank;
  require(rank % kRankStep == 0, "The factors' rank must be a multiple of 16.");
  down.expect("The down factors", out.type, {slots, inner, kAny});
  const Size inputs = down.columns();
  if (lookup) x.expect("The input", Type::i32, {tokens});
  if (!lookup) x.expect("The input", out.type, {tokens, inputs});
  ranks.expect("The ranks", Type::i32, {slots});
  order.expect("The order", Type::i32, {tokens});
  tiles.expect("The tiles", Type::i32, {kAny});
  require(tiles.columns() % 3 == 0, "A tile must have a slot, a place and a count.");
  return {[=](Machine& machine) {
    const auto lora_matmul = machine.kernels(out.type).lora_matmul;
    const auto sorted = order.indices("A token's place", 0, tokens);
    const auto ids = lookup ? x.indices("A token id", 0, inputs) : std::vector<std::int32_t>();
    std::vector<Task> downs, ups;
    for (const Tile& tile : adapted_tiles(tiles, ranks, rank, sorted)) {
      for (Size part = 0, first = 0; first < width; part++) {
        for (Size i = 0; i < tile.rank; i += kRankStep) {
          downs.push_back({tile, part, part * rank + i, kRankStep});
        }
        for (const Size end = first + parts[part]; first < end; first += ups.back().count) {
          ups.push_back({tile, part, first, std::min(kColumns, end - first)});
        }
      }
    }
    std::vector<char> hidden(tokens * inner * item);
    machine.pool.run(downs.size(), [&](Size index, int) {
      const auto& [tile, part, first, count] = downs[index];
      const char* factor = down.row(tile.slot * inner + first);
      char* to = hidden.data() + first * item;
      if (!lookup) {
        return lora_matmul({factor, inputs, inputs, count}, {x.data, inputs, tile.tokens},
                           {to, inner, tile.tokens}, tile.count);
      }
      for (Size i = 0; i < tile.count * count; i++) {
        const Size token = tile.tokens[i / count], row = i % count;
        std::memcpy(to + (token * inner + row) * item, factor + (row * inputs + ids[token]) * item,
                    item);
      }
    });
    machine.pool.run(ups.size(), [&](Size index, int) {
      const auto& [tile, part, first, count] = ups[index];
      lora_matmul({up.row(tile.slot * width + first), rank, tile.rank, count},
                  {hidden.data() + part * rank * item, inner, tile.tokens},
                  {out.data + first * item, width, tile.tokens}, tile.count);
    });
  }};
}

}  // namespace vllm
