// What each instruction set provides: single-threaded functions on memory that is already checked.
//
// A token's result never depends on its batch. Every sum runs in an order fixed by the feature's
// or the key's own index, so tiles, threads and chunks only decide who does the work.
#pragma once

#include <cstdint>

namespace vllm {

using Size = std::int64_t;

enum class Type { f32, f16, bf16, i32, e4m3, e5m2 };
enum class Activation { none, silu, relu, gelu, gelu_tanh, quick_gelu, relu2, clamped_swiglu };

constexpr Size kPanel = 64;       // Outputs that are packed side by side.
constexpr Size kBlockRows = 192;  // The most tokens in one call of `linear`.
constexpr Size kStrip = 32;       // Inputs that are quantized to int8 with one scale.
constexpr Size kEntry = 8;        // Weights in a codebook's entry.
constexpr Size kKeyTile = 16;     // Keys that are cached side by side.
constexpr Size kKeyChunk = 256;   // Keys that share one softmax before they are merged.
constexpr Size kPartialTail = 16;
constexpr Size kStateTokens = 16;  // Tokens that a recurrent state takes while it is in cache.
constexpr int kDeltaRows = 4;      // Rows of the delta rule's state that are updated together.
constexpr Size kMaxTaps = 16;      // Of a convolution.
constexpr Size kNullSlot = 0;

// Integer weights are words, [panel][strip][bits][kPanel]. An output's words hold a plane of its
// weights' low bits, and then one of the rest. In a plane, each byte of a word serves every fourth
// input, lowest bits first, so that a shift and a mask leave four neighbours as bytes.
constexpr Size kLowPlane[] = {0, 0, 2, 2, 4, 4, 4, 0, 8};  // Its width, by the weights'.

// Twice the value of each FP4 (e2m1) code, plus kFp4Middle.
constexpr int kFp4Middle = 16;
constexpr std::uint8_t kFp4Values[] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

// A weight is `(value - 2 ** (bits - 1)) * scale + offset`. With `factors`, values are FP4 codes,
// and a weight is `(kFp4Values[value] - kFp4Middle) * scale * factor`. With `lookup`, they are
// indices, and a weight is `(levels[0][value] - 128) * scale + offset`.
struct IntFormat {
  Size bits, strips, groups;
  Size group;  // Its inputs, a multiple of half a strip.
  Type scale_type;
  bool offsets;
  Size terms;  // Each further one holds what rounding the one before has lost.
  Size rows;
  const void* scales;  // [panel][group][scales, offsets][kPanel]
  const float* factors;  // [panel][kPanel], or null.
  bool lookup;
  std::uint8_t levels[3][16];  // Whole, then their high nibbles, then their low ones.
};

// Codes are words, [panel][strip][words][kPanel]. Each kEntry inputs have a code for each book: a
// byte if a book has 256 entries, and else 16 bits. A weight is its entries' sum, times a factor.
struct CodeFormat {
  Size words, books, entries, table_count;
  const char* codebooks;       // [table][book][entry][kEntry]. Floats, if codes are bytes.
  const std::int32_t* tables;  // [panel][kPanel]
  const float* factors;        // Likewise.
};

// A strip of one token's inputs. The last two fields have an entry for each half, or one for both.
struct QuantizedStrip {
  std::int8_t values[kStrip];
  float scale;
  std::uint32_t starts[2];  // What a sum starts from, to take the weights' middle off.
  float totals[2];          // Of the inputs so far in this group, for the offsets.
};

// Other weights are [panel][step][kPanel][depth], where a step is `depth` inputs. A gated panel
// holds kPanel / 2 gates, then the values that they multiply.
struct Matmul {
  const void* x;  // Operands, [rows][steps * depth]. For integers, Rounded [term][strip][rows].
  const void* weights;
  const void* bias;  // Or null. In the checkpoint's order.
  void* out;         // [rows][width]
  Size steps, width;
  Activation activation;
  bool gated;
  const IntFormat* integers;
  const CodeFormat* codes;  // For these a step is a strip, and operands are floats.
};

// A weight as a checkpoint has it: a row for each output, `stride` elements apart.
struct LoraMatrix {
  const void* data;
  Size stride, inputs, outputs;
};

// Some of a matrix's rows, which are `stride` elements apart.
struct GatheredRows {
  void* data;
  Size stride;
  const std::int32_t* picks;
};

struct Norm {
  const void *x, *weight, *bias;
  void *residual, *out;  // The residual, if any, becomes the sum.
  Size size;
  float eps;
  bool centered;
};

// They are `stride` elements apart.
struct StridedRows {
  const void* data;
  Size stride;
};

// These four are as their references in Python say.
struct Span {
  Size token, count, slot, source, snapshot, mark;
};

struct Convolution {
  StridedRows x;
  const void *weight, *bias;
  void *state, *out;
  Size channels, width;
  Activation activation;
};

// Without A, it is the recurrence alone, and `ba` has beta and the log of the decay, as floats.
struct DeltaRule {
  StridedRows qkv, gate, ba;
  const void* gains;
  const float *A, *dt_bias;
  float* state;
  void* out;
  Size key_heads, value_heads, key_dim, value_dim;
  float eps;
};

struct Ssd {
  StridedRows x, dt, B, C;
  const float *A, *D, *dt_bias;
  float* state;
  void* out;
  Size heads, heads_per_group, head_dim, size;
  float least_step, greatest_step;
};

// The cache is [block][KV head][tile][keys, values]. A tile's keys are [width / depth][kKeyTile]
// [depth] and its values [kKeyTile / depth][width][depth], so both are read as weights are.
struct Attention {
  Size heads, kv_heads, head_dim, rotary_dim, block_size, window, tokens;
  Size width;  // `head_dim`, padded to a multiple of 16.
  float scale, eps, soft_cap;
  Size kv_parts;  // What follows a token's queries: 2 for keys and values, 1 for keys, or 0.
  Size reach;     // Of `bias`, which is [head][offsets from -reach to reach].
  bool interleaved, bidirectional, chunked, value_norm;  // A bidirectional window goes both ways.
  Type cached;
  float key_scale, value_scale;  // They are cached in these units. `scale` includes the first.
  const void *qkv, *q_norm, *k_norm;
  const float *rope, *slopes, *sinks, *bias;
  const std::int32_t* rope_rows;  // By token. If null, they are the positions.
  void* queries;  // Operands, [KV head][token][head in its group][width].
  void *cache, *out;
};

// Consecutive tokens of one request.
struct QueryTile {
  Size token, position, count;
  Size end;                    // Of the keys that any of them sees.
  const std::int32_t* blocks;  // The request's, from the column `first_column` on.
  Size first_column;
};

// A tile's queries for one KV head, against one chunk of keys.
struct Split {
  const QueryTile* q_tile;
  Size kv_head, chunk;
};

// As SampleOp.checked gives them.
enum class Fault : std::int32_t { none, no_token_left, not_finite };

struct Sampled {
  std::int32_t token;
  Fault fault;
};

struct Filter {
  float temperature, top_p, min_p;
  std::int32_t top_k;
};

// For one element type. Its matmuls take operands, which are that type itself if `depth` is 2,
// and floats otherwise.
struct Kernels {
  Size depth;
  void (*to_float)(const void* from, float* to, Size count);
  void (*from_float)(const float* from, void* to, Size count);
  void (*scale)(const void* x, float factor, void* out, Size count);
  void (*add_scaled)(const void* x, float factor, float* total, Size count);
  float (*dot)(const void* a, const void* b, Size count);
  void (*linear)(const Matmul&, Size panel, Size first_row, Size rows);
  void (*quantize_inputs)(const IntFormat&, float* x, QuantizedStrip* out);
  void (*integer_linear)(const Matmul&, Size panel, Size first_row, Size rows);
  // One output's weights before their factor. A `table` that doesn't exist is taken as the nearest.
  void (*decode_codes)(const CodeFormat&, const std::uint32_t* words, Size table, Size strips,
                       float* to);
  void (*codebook_linear)(const Matmul&, Size panel, Size first_row, Size rows);
  void (*lora_matmul)(const LoraMatrix&, GatheredRows x, GatheredRows out, Size rows);
  void (*activate)(const void* x, void* out, Size width, Activation, bool gated);
  void (*norm)(const Norm&, Size row);
  // By one factor if it is `shared`, and by the factors' sigmoids if `squash`.
  void (*multiply)(const void* x, const void* factors, void* out, Size size, bool shared,
                   bool squash);
  void (*gated_norm)(const void* x, const void* gate, const void* weight, void* out, Size size,
                     float eps, bool gate_first);

  void (*convolve)(const Convolution&, const Span&, Size first_channel, Size channels);
  // `scratch` holds one head's inputs for kStateTokens tokens.
  void (*delta_rule)(const DeltaRule&, const Span&, Size head, float* scratch);
  void (*ssd)(const Ssd&, const Span&, Size head, float* scratch);

  // `scratch` holds twice `width` floats.
  void (*store)(const Attention&, const QueryTile&, Size kv_head, float* scratch);
  // A partial result holds, for each query, `width` weighted sums and then kPartialTail floats
  // that begin with the row max and the row sum. Meanwhile the keys of `next` are fetched.
  void (*attend_chunk)(const Attention&, Split, Split next, float* partial);
  void (*merge)(float* partial, const float* next, Size queries, Size width);
  void (*finish)(const Attention&, const QueryTile&, Size kv_head, const float* partial);

  Sampled (*sample)(const void* logits, Size size, float temperature, float least,
                 const std::int32_t* keys);
  // `scratch` holds twice `size` floats, each rounded up to a multiple of 16.
  float (*cutoff)(const void* logits, Size size, const Filter&, float* scratch);
  float (*log_sum_exp)(const void* logits, Size size);
  std::int32_t (*rank)(const void* logits, Size size, Size token);
};

// Each is indexed by Type.
namespace portable { extern const Kernels kernels[3]; }
namespace avx2 { extern const Kernels kernels[3]; }
namespace avx512 { extern const Kernels kernels[3]; }

}  // namespace vllm
