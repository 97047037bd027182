"""Writes tests/quant/gguf/families: a tiny model of each family, by llama.cpp, with its answers.

    uv pip install llama-cpp-python==0.3.38
    python tests/quant/make_gguf_families.py LLAMA_CPP_SOURCE [--wide] [--out FOLDER] [NAME ...]

`make_gguf.py` says what LLAMA_CPP_SOURCE is. The answers are llama.cpp's on its own float32 copy of
the quantized file, on which it rounds no activations. Those named `rounded` are on the file itself.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import torch
from make_gguf import TEMPLATE, TEXT, convert, quantize, write_tokenizer
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.checkpoints import FAMILIES, edit_json, edit_tensors, random_model
from support.tokenizers import byte_fallback_tokenizer

STEPS = 12
FUSED = "--fuse-qkv", "--fuse-gate-up-exps"


class Case(NamedTuple):
    family: str  # Of `support.checkpoints`.
    split: str | None  # None is SentencePiece.
    kind: str
    wide_kind: str  # With --wide, for types whose blocks have 256 weights.
    config: dict = {}  # noqa: RUF012
    options: tuple = ()


def _rope(family, **values):
    return {"rope_parameters": FAMILIES[family][1]["rope_parameters"] | values}


_DELTA = {"linear_value_head_dim": 32}
_GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 8}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "mscale": 1.0}
_YARN |= {"original_max_position_embeddings": 16, "mscale_all_dim": 1.0}
_MLA = {"v_head_dim": 32, "n_routed_experts": 8, "num_nextn_predict_layers": 0}
_MAMBA = {"mamba_num_heads": 8, "moe_shared_expert_intermediate_size": 64}
CASES = {
    "mixtral": Case("mixtral", None, "Q4_0", "Q3_K_M", {"sliding_window": None}),
    "ministral3": Case(
        "llama",
        "tekken",
        "Q4_1",
        "Q2_K",
        {"model_type": "ministral3", "head_dim": 32, "pad_token_id": None}
        | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
        FUSED,
    ),
    "qwen2-moe": Case("qwen2-moe", "qwen2", "Q5_1", "Q4_K_M", {"mlp_only_layers": []}),
    "qwen3-moe": Case("qwen3-moe", "qwen2", "IQ4_NL", "IQ4_XS", {}, FUSED[:1]),
    "qwen3-next": Case(
        "qwen3-next", "qwen2", "Q4_0", "Q4_K_M", _DELTA | {"mlp_only_layers": []}, ("--no-mtp",)
    ),
    "qwen3.5": Case("qwen3.5", "qwen35", "Q4_0", "Q3_K_M", _DELTA),
    "qwen3.5-moe": Case(
        "qwen3.5-moe-with-vision", "qwen35", "Q4_1", "Q4_K_M", _DELTA, ("--no-mtp", *FUSED)
    ),
    "gemma2": Case("gemma2", None, "Q4_0", "Q5_K_M", _GEMMA),
    "gemma3": Case(
        "gemma3-with-vision",
        None,
        "Q4_0",
        "IQ4_XS",
        _GEMMA | {"sliding_window_pattern": 6, "num_hidden_layers": 6},
    ),
    "gemma4-e": Case(
        "gemma4-e",
        "gemma4",
        "Q4_0",
        "Q4_K_M",
        {"sliding_window": 8, "hidden_size_per_layer_input": 32},
    ),
    "gemma4-moe": Case("gemma4-moe", "gemma4", "Q5_0", "Q6_K", {"sliding_window": 8}),
    # llama.cpp rounds YaRN's ramp, whatever a file says.
    "gpt-oss": Case(
        "gpt-oss",
        "gpt-4o",
        "MXFP4_MOE",
        "MXFP4_MOE",
        {"sliding_window": 8} | _rope("gpt-oss", truncate=True),
    ),
    # It also passes over Phi-3's window, and picks RoPE's factors by its context of 256 tokens.
    "phi3": Case(
        "phi3",
        None,
        "Q4_0",
        "Q2_K",
        {"sliding_window": None, "original_max_position_embeddings": 256}
        | _rope(
            "phi3",
            partial_rotary_factor=0.75,
            short_factor=[1 + i / 8 for i in range(6)],
            long_factor=[2 + i / 2 for i in range(6)],
        ),
    ),
    "lfm2": Case("lfm2", "lfm2", "Q4_0", "Q4_K_M", {"conv_bias": False}),
    "lfm2-moe": Case("lfm2-moe", "lfm2", "Q4_0", "Q3_K_M", {"routed_scaling_factor": 1.0}),
    "glm4-moe": Case("glm4-moe", "glm4", "Q4_0", "Q4_K_M", {"n_routed_experts": 8}, ("--no-mtp",)),
    "minimax-m2": Case(
        "minimax-m2", "minimax-m2", "Q4_0", "Q4_K_M", {"rotary_dim": 8, "scoring_func": "sigmoid"}
    ),
    "nemotron-h": Case("nemotron-h", "tekken", "Q4_0", "Q4_K_M", _MAMBA | {"moe_latent_size": 32}),
    "nemotron-h-dense": Case(
        "nemotron-h", "tekken", "Q4_0", "Q4_K_M", _MAMBA | {"hybrid_override_pattern": "M-*-"}
    ),
    "deepseek-v2": Case(
        "deepseek-v2",
        "deepseek-v3",
        "Q4_0",
        "Q4_K_M",
        _MLA | {"q_lora_rank": 32, "n_group": 1, "topk_group": 1, "topk_method": "greedy"},
    ),
    "deepseek-v3": Case(
        "deepseek-v3",
        "deepseek-v3",
        "Q4_0",
        "Q2_K",
        _MLA | {"q_lora_rank": 32, "scoring_func": "sigmoid"} | _rope("deepseek-v3", mscale=0.7),
    ),
}


def sizes(case, wide):
    """Multiples of a block, for each size that the family has."""
    own, inner = FAMILIES[case.family][1], 256 if wide else 32
    found = {"intermediate_size": inner, "moe_intermediate_size": inner, "vocab_size": 320}
    found |= {"shared_expert_intermediate_size": 2 * inner, "block_ff_dim": 3 * inner}
    found = {key: size for key, size in found.items() if key in own or key == "vocab_size"}
    if "vocab_size_per_layer_input" in own:
        found["vocab_size_per_layer_input"] = 320
    if wide:
        found |= {"hidden_size": 256, "head_dim": own.get("head_dim", 16)}
        if "kv_lora_rank" in own or case.family in ("phi3", "lfm2", "lfm2-moe", "qwen2-moe"):
            del found["head_dim"]
            found |= {"num_attention_heads": 16} if case.family == "phi3" else {}
    return found


def save(folder, case, wide):
    config = sizes(case, wide) | case.config
    if wide and "linear_value_head_dim" in config:
        config["linear_num_value_heads"] = 8  # The output's blocks then hold several heads.
    model = random_model(case.family, **config)
    model.save_pretrained(folder)
    if case.split == "gemma4":
        tokenizer = byte_fallback_tokenizer()
        tokenizer.add_tokens([f"<unused{i}>" for i in range(320 - len(tokenizer))])
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(folder)
    else:
        glm = "<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>"
        write_tokenizer(folder, case.split, glm if case.split == "glm4" else ())
    if case.family == "nemotron-h":  # As published configs are. Only a mixture's has experts.
        pattern = model.config.hybrid_override_pattern
        unsaid = ["layers_block_type", "layer_types"]
        unsaid += (
            []
            if "E" in pattern
            else ["num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"]
        )
        layers = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        # With a type that Transformers lacks, the converter reads the file as it is.
        edit_json(folder / "config.json", unsaid, **layers, model_type="nemotron_h_remote")
    if case.family == "qwen3.5":  # Published files have a layer that drafts tokens.
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)
        with edit_tensors(folder) as tensors:
            size = model.config.hidden_size
            tensors["mtp.fc.weight"] = torch.zeros(size, 2 * size)
            for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
                tensors[f"mtp.{norm}.weight"] = torch.zeros(size)
            for name in list(tensors):
                if (rest := name.partition("layers.1.")[2]) and name.startswith("model"):
                    tensors[f"mtp.layers.0.{rest}"] = tensors[name].clone()
    return model


def answers(file):
    """Its tokens for TEXT, the logits after each, and then the likeliest tokens, one at a time."""
    options = {"type_k": 0, "type_v": 0, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    model = llama_cpp.Llama(str(file), n_ctx=128, logits_all=True, **options)
    model.eval(prompt := model.tokenize(TEXT.encode()))
    logits, tokens = torch.tensor(model.scores[: len(prompt)], dtype=torch.float16), []
    for _ in range(STEPS):
        tokens.append(int(model.scores[model.n_tokens - 1].argmax()))
        model.eval(tokens[-1:])
    return {"prompt": torch.tensor(prompt), "logits": logits, "tokens": torch.tensor(tokens)}


def write(source, case, file, wide):
    with tempfile.TemporaryDirectory() as scratch:
        model = save(folder := Path(scratch, "tiny"), case, wide)
        plain = convert(source, folder, case.split, "--outtype", "f32", *case.options)
        quantize(plain, file, case.wide_kind if wide else case.kind)
        found = answers(quantize(file, folder / "copy.gguf", "F32"))
        if wide:
            found["rounded"] = answers(file)["logits"]
            found["transformers"] = model(found["prompt"][None]).logits[0].detach()
            plain.rename(file.with_suffix(".f32.gguf"))
    save_file(found, file.with_suffix(".safetensors"), {"text": TEXT})


@llama_cpp.llama_log_callback
def log_errors(level, text, _):
    if level == 4:
        sys.stderr.write(text.decode())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("names", nargs="*", default=CASES)
    parser.add_argument("--wide", action="store_true", help="also keep each unquantized file")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "gguf/families")
    args = parser.parse_intermixed_args()
    args.out.mkdir(exist_ok=True)
    llama_cpp.llama_log_set(log_errors, None)
    for name in args.names:
        write(args.source, CASES[name], args.out / f"{name}.gguf", args.wide)
        print("Wrote", name, flush=True)


if __name__ == "__main__":
    main()
