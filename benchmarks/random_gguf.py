"""Writes a GGUF file of a published model's shape, with random weights, for timing.

    python benchmarks/random_gguf.py qwen3.5-0.8b FILE

Tensors have the names and types that llama.cpp's converter and `llama-quantize Q4_0` give them.
"""

import math
import string
import sys
from itertools import chain, count, islice, product

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

Type = gguf.GGMLQuantizationType


def attention(size, heads, kv_heads, head_dim, gated):
    return {
        "attn_q.weight": ((1 + gated) * heads * head_dim, size),
        "attn_k.weight": (kv_heads * head_dim, size),
        "attn_v.weight": (kv_heads * head_dim, size),
        "attn_q_norm.weight": (head_dim,),
        "attn_k_norm.weight": (head_dim,),
        "attn_output.weight": (size, heads * head_dim),
    }


def mlp(size, inner, *experts):
    shapes = {"gate": (inner, size), "up": (inner, size), "down": (size, inner)}
    suffix = "_exps" if experts else ""
    return {f"ffn_{name}{suffix}.weight": (*experts, *shape) for name, shape in shapes.items()}


def qwen3_5(size=1024, inner=3584, layers=24, vocab=248_320):
    """Qwen3.5-0.8B."""
    heads, dim = 16, 128  # Of linear attention, for both keys and values.
    linear = {
        "attn_qkv_gate.weight": (4 * heads * dim, size),
        "ssm_beta_alpha.weight": (2 * heads, size),
        "ssm_conv1d.weight": (3 * heads * dim, 4),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (dim,),
        "ssm_out.weight": (size, heads * dim),
    }
    full = attention(size, heads=8, kv_heads=2, head_dim=256, gated=True)
    both = mlp(size, inner) | {"attn_norm.weight": (size,), "post_attention_norm.weight": (size,)}
    values = {
        "feed_forward_length": inner,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": dim,
        "ssm.group_count": heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * dim,
    }
    outside = {"token_embd.weight": (vocab, size), "output_norm.weight": (size,)}
    return (
        "qwen35",
        values,
        outside,
        [(linear if (i + 1) % 4 else full) | both for i in range(layers)],
    )


def lfm2_moe(size=2048, inner=7168, layers=24, vocab=65_536, experts=32, expert_inner=1792):
    """LFM2-8B-A1B."""
    kv_heads = [8 if i in (2, 6, 10, 14, 18, 21) else 0 for i in range(layers)]
    full = attention(size, heads=32, kv_heads=8, head_dim=size // 32, gated=False)
    convolution = {
        "shortconv.in_proj.weight": (3 * size, size),
        "shortconv.conv.weight": (size, 3),
        "shortconv.out_proj.weight": (size, size),
    }
    router = {"ffn_gate_inp.weight": (experts, size), "exp_probs_b.bias": (experts,)}
    dense, sparse = mlp(size, inner), mlp(size, expert_inner, experts) | router
    norms = {"attn_norm.weight": (size,), "ffn_norm.weight": (size,)}
    values = {
        "feed_forward_length": inner,
        "attention.head_count": 32,
        "attention.head_count_kv": kv_heads,
        "shortconv.l_cache": 3,
        "leading_dense_block_count": 2,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": expert_inner,
        "expert_gating_func": 2,
    }
    outside = {"token_embd.weight": (vocab, size), "token_embd_norm.weight": (size,)}
    blocks = [
        (full if heads else convolution) | (dense if i < 2 else sparse) | norms
        for i, heads in enumerate(kv_heads)
    ]
    return "lfm2moe", values, outside, blocks


SHAPES = {"qwen3.5-0.8b": qwen3_5, "lfm2-8b-a1b": lfm2_moe}


def type_of(name, shape):
    if len(shape) == 1 or name.endswith(("conv1d.weight", "conv.weight", "gate_inp.weight")):
        return Type.F32
    return Type.Q6_K if name == "token_embd.weight" else Type.Q4_0  # That is also the head.


def random_tensor(rng, name, shape):
    """A matrix keeps its input's size. Quantized ones are random bytes, with scales to suit."""
    spread, kind = shape[-1] ** -0.5, type_of(name, shape)
    if len(shape) == 1:
        value = 0 if name.endswith("bias") else -1 if name.endswith("ssm_a") else 1
        return np.full(shape, value, np.float32)
    if kind == Type.F32:
        return rng.normal(0, spread, shape).astype(np.float32)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(math.prod(shape) // weights, size), dtype=np.uint8)
    place, unscaled = (slice(2), 4.6) if kind == Type.Q4_0 else (slice(-2, None), 1366)
    scales = blocks[:, place].view(np.uint16)
    scales[:] = scales & 0x8000 | np.float16(spread / unscaled).view(np.uint16)  # Of either sign.
    return blocks


def add_tokenizer(writer, size):
    words = (map("".join, product(string.ascii_lowercase, repeat=n)) for n in count(2))
    tokens = chain(["<|endoftext|>"], sorted(ByteLevel.alphabet()), chain.from_iterable(words))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(list(islice(tokens, size)))
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)


def write(shape_name, path, **sizes):
    architecture, values, tensors, blocks = SHAPES[shape_name](**sizes)
    for layer, block in enumerate(blocks):
        tensors |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    vocab, size = tensors["token_embd.weight"]
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    writer.add_block_count(len(blocks))
    writer.add_embedding_length(size)
    writer.add_context_length(32_768)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    for key, value in values.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    add_tokenizer(writer, vocab)
    for name, shape in tensors.items():
        weights, size = gguf.GGML_QUANT_SIZES[kind := type_of(name, shape)]
        total = math.prod(shape) // weights * size
        writer.add_tensor_info(name, shape, np.dtype(np.float32), total, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in tensors.items():
        writer.write_tensor_data(random_tensor(rng, name, shape))
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:])
