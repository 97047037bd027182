// Checks a step's requests and blocks, and shares their attention among threads.

#include <deque>

#include "ops.h"

namespace vllm {
namespace {

constexpr Size kTaskQueries = 48;  // They pass over a chunk of keys while it is in cache.

Size end_chunk(const QueryTile& q_tile) { return ceil_div(q_tile.end, kKeyChunk); }

struct Step {
  std::vector<std::int32_t> blocks;
  std::deque<QueryTile> q_tiles;
  std::vector<Split> tasks;  // Each query tile and KV head, with the first chunk that it sees.
  Size tokens = 0;

  Step(const Attention& job, const Array& requests, const Array& table, Size positions,
       Size cache_blocks) {
    const auto fields = requests.indices("A request's field", 0, kMaxExtent);
    const Size most = std::max<Size>(1, kTaskQueries * job.kv_heads / job.heads);
    auto first_key = [&](Size position) {
      return job.chunked ? position / job.window * job.window
                         : std::max<Size>(0, position + 1 - job.window);
    };
    std::vector<Size> offsets;
    for (std::size_t i = 0; i < fields.size(); i += 3) {
      const Size row = fields[i], start = fields[i + 1], count = fields[i + 2], end = start + count;
      if (count == 0) continue;
      check_index("A request's row", row, 0, table.shape[0]);
      check_index("A token's place in the batch", tokens + count - 1, 0, job.tokens);
      check_index("A position", end - 1, 0, positions);
      const Size column = first_key(start) / job.block_size, first_q_tile = q_tiles.size();
      for (Size done = 0; done < count; done += most) {
        const Size size = std::min(most, count - done);
        const Size seen = std::min(end, start + done + size + job.bidirectional * (job.window - 1));
        q_tiles.push_back({tokens + done, start + done, size, seen, {}, column});
        offsets.push_back(blocks.size());
      }
      for (Size kv_head = 0; kv_head < job.kv_heads; kv_head++) {
        for (auto q_tile = q_tiles.begin() + first_q_tile; q_tile != q_tiles.end(); ++q_tile) {
          tasks.push_back({&*q_tile, kv_head, first_key(q_tile->position) / kKeyChunk});
        }
      }
      const std::int32_t* columns = table.as<std::int32_t>() + row * table.columns();
      blocks.insert(blocks.end(), columns + column, columns + ceil_div(end, job.block_size));
      tokens += count;
    }
    for (Size block : blocks) check_index("A block number", block, 0, cache_blocks);
    for (std::size_t i = 0; i < q_tiles.size(); i++) q_tiles[i].blocks = blocks.data() + offsets[i];
  }

  // What the same thread most likely takes after `split`, which is part of `task`.
  Split after(Size task, Split split) const {
    if (++split.chunk < end_chunk(*split.q_tile)) return split;
    return tasks[std::min<Size>(task + 1, tasks.size() - 1)];
  }
};

void store(Pool& pool, const Kernels& kernels, const Attention& job, const Step& step) {
  Scratch<float> scratch(pool.threads() * 2 * job.width);
  pool.run(step.tasks.size(), [&](Size task, int thread) {
    const Split split = step.tasks[task];
    kernels.store(job, *split.q_tile, split.kv_head, scratch.get() + thread * 2 * job.width);
  });
}

void attend_unsplit(Pool& pool, const Kernels& kernels, const Attention& job, const Step& step) {
  const Size group = job.heads / job.kv_heads;
  const Size floats = std::max(group, kTaskQueries) * (job.width + kPartialTail);
  Scratch<float> scratch(pool.threads() * 2 * floats);
  pool.run(step.tasks.size(), [&](Size task, int thread) {
    Split split = step.tasks[task];
    float *partial = scratch.get() + thread * 2 * floats, *part = partial + floats;
    kernels.attend_chunk(job, split, step.after(task, split), partial);
    while (++split.chunk < end_chunk(*split.q_tile)) {
      kernels.attend_chunk(job, split, step.after(task, split), part);
      kernels.merge(partial, part, split.q_tile->count * group, job.width);
    }
    kernels.finish(job, *split.q_tile, split.kv_head, partial);
  });
}

// For a few single tokens, threads share a task's chunks. The merges, and so the bits, are the same.
void attend_split(Pool& pool, const Kernels& kernels, const Attention& job, const Step& step,
                  Size chunks) {
  const Size group = job.heads / job.kv_heads, floats = group * (job.width + kPartialTail);
  Scratch<float> partials(step.tasks.size() * chunks * floats);
  pool.run(step.tasks.size() * chunks, [&](Size i, int) {
    Split split = step.tasks[i / chunks];
    if ((split.chunk += i % chunks) >= end_chunk(*split.q_tile)) return;
    kernels.attend_chunk(job, split, step.after(i / chunks, split), partials.get() + i * floats);
  });
  pool.run(step.tasks.size(), [&](Size task, int) {
    const Split split = step.tasks[task];
    float* partial = partials.get() + task * chunks * floats;
    for (Size i = 1; i < end_chunk(*split.q_tile) - split.chunk; i++) {
      kernels.merge(partial, partial + i * floats, group, job.width);
    }
    kernels.finish(job, *split.q_tile, split.kv_head, partial);
  });
}

}  // namespace

Call attend(Array out, Array qkv, Array cache, Array requests, Array table, OptionalArray rope,
            OptionalArray q_norm, OptionalArray k_norm, OptionalArray cache_scales,
            OptionalArray sinks, OptionalArray bias, OptionalArray slopes, int heads, int head_dim,
            float scale, float eps, std::optional<int> window, float soft_cap, bool interleaved,
            bool bidirectional, bool chunked, bool value_norm, OptionalArray rope_rows) {
  out.expect_rows("The output");
  require(heads > 0 && head_dim > 0 && window.value_or(1) > 0,
          "The heads, their size and the window must be positive.");
  const Size tokens = out.shape[0], width = round_up(head_dim, 16);
  out.expect("The output", out.type, {tokens, Size(heads) * head_dim});
  const bool fp8 = cache.itemsize() == 1;
  cache.expect("The cache", fp8 ? cache.type : out.type, {kAny, kAny, kAny, 2 * width});
  require(fp8 == cache_scales.has_value(), "An 8-bit cache must have scales, and no other may.");
  if (fp8) cache_scales->expect("The cache's scales", Type::f32, {2});
  const Size kv_heads = cache.shape[1], block_size = cache.shape[2];
  require(kv_heads > 0 && heads % kv_heads == 0, "The heads must share KV heads evenly.");
  require(block_size > 0 && block_size % kKeyTile == 0, "A block must hold a multiple of 16 keys.");
  const Size kv_parts = std::clamp<Size>((qkv.columns() / head_dim - heads) / kv_heads, 0, 2);
  qkv.expect("The input", out.type, {tokens, (heads + kv_parts * kv_heads) * head_dim});
  requests.expect("The requests", Type::i32, {kAny, 3});
  table.expect("The block table", Type::i32, {kAny, kAny});
  if (q_norm) q_norm->expect("The queries' norm", out.type, {head_dim});
  if (k_norm) k_norm->expect("The keys' norm", out.type, {head_dim});
  if (slopes) slopes->expect("The slopes", Type::f32, {heads});
  if (sinks) sinks->expect("The sinks", Type::f32, {heads});
  const Size reach = bias ? bias->columns() / 2 : 0;
  if (bias) bias->expect("The relative bias", Type::f32, {heads, 2 * reach + 1});
  Size positions = std::min(table.columns() * block_size, kMaxExtent), rotary_dim = 0;
  if (rope) {
    rope->expect("The RoPE table", Type::f32, {kAny, kAny});
    if (!rope_rows) positions = std::min(positions, rope->shape[0]);
    rotary_dim = rope->columns();
    require(rotary_dim % 2 == 0 && rotary_dim <= head_dim,
            "RoPE must rotate an even number of features, and no more than a head has.");
  }
  require(rope || !rope_rows, "Rows of RoPE need its table.");
  if (rope_rows) rope_rows->expect("The rows of RoPE", Type::i32, {tokens});
  return {[=](Machine& machine) {
    std::vector<std::int32_t> rows;
    if (rope_rows) rows = rope_rows->indices("A row of RoPE", 0, rope->shape[0]);
    const Kernels& kernels = machine.kernels(out.type);
    Scratch<float> queries(tokens * heads * width / (fp8 ? 1 : kernels.depth));
    const float unit = cache.type == Type::e4m3 ? 256 : 1;  // As simd/fp8.h counts.
    const float key_scale = fp8 ? cache_scales->as<float>()[0] * unit : 1;
    const float value_scale = fp8 ? cache_scales->as<float>()[1] * unit : 1;
    const Attention job{
        .heads = heads, .kv_heads = kv_heads, .head_dim = head_dim, .rotary_dim = rotary_dim,
        .block_size = block_size, .window = window.value_or(kMaxExtent), .tokens = tokens,
        .width = width, .scale = scale * key_scale, .eps = eps, .soft_cap = soft_cap,
        .kv_parts = kv_parts, .reach = reach, .interleaved = interleaved,
        .bidirectional = bidirectional, .chunked = chunked, .value_norm = value_norm,
        .cached = cache.type, .key_scale = key_scale, .value_scale = value_scale,
        .qkv = qkv.data, .q_norm = data_of(q_norm), .k_norm = data_of(k_norm),
        .rope = rope ? rope->as<float>() : nullptr,
        .slopes = slopes ? slopes->as<float>() : nullptr,
        .sinks = sinks ? sinks->as<float>() : nullptr, .bias = bias ? bias->as<float>() : nullptr,
        .rope_rows = rope_rows ? rows.data() : nullptr,
        .queries = queries.get(), .cache = cache.data, .out = out.data,
    };
    const Step step(job, requests, table, positions, cache.shape[0]);
    store(machine.pool, kernels, job, step);

    Size chunks = 0;
    for (Split task : step.tasks) chunks = std::max(chunks, end_chunk(*task.q_tile) - task.chunk);
    const Size tasks = step.tasks.size();
    if (tasks == step.tokens * kv_heads && chunks > 1 && tasks < 4 * machine.pool.threads()) {
      attend_split(machine.pool, kernels, job, step, chunks);
    } else {
      attend_unsplit(machine.pool, kernels, job, step);
    }
    std::fill(out.row(step.tokens), out.row(tokens), 0);  // Padding.
  }};
}

}  // namespace vllm
