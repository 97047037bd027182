"""A tiny random checkpoint of each of Transformers' causal model types, and how the engine runs it.

Run as a program, it rewrites the table in docs/model-types.md.
"""

import atexit
import copy
import dataclasses
import re
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from support.checkpoints import random_prompts
from support.engines import greedy, start
from vllm.exceptions import CheckpointError

DOC = Path(__file__).parents[2] / "docs" / "model-types.md"
TYPES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LIMITS = {"max_model_len": 96, "max_num_batched_tokens": 40, "max_num_seqs": 3}
VOCAB, LAYERS = 256, 4

# A whole number whose key matches a pattern becomes no more than that pattern's size.
_SIZES = {
    r"vocab(_size(_per_layer_input|_base)?)?$": VOCAB,
    r"^(num|n)_(hidden_|decoder_|encoder_)?layers?$|^(de|en)coder_layers$|^num_blocks$": LAYERS,
    r"^index(er)?_n_heads$": 32,  # With fewer, scores tie at zero, and any choice is right.
    r"key_value_heads$|^linear_num_key_heads$|^(n|o)_groups?$|^num_expert_group$": 2,
    r"^num_experts_per_tok|^moe_(top)?k$|^num_kv_shared|^index_topk_b|^depth$|_per_stack$": 2,
    r"^(topk_group|first_k_dense_replace)$": 1,
    r"^mamba_n(um)?_heads$|^(num|num_local|n_routed|moe_num)_experts$|^zero_expert_num$": 8,
    r"heads$|^n_head$|^split_ngram_parts$": 4,
    r"^qk_rope_head_dim$|^rotary_dim$|state_size$|d_state$|^(mamba_)?chunk_size$": 16,
    r"^index(er)?_(topk|budget|block_size|num_local_tokens)$": 16,
    r"^(sliding_|attention_)?window(_size)?$|^local_attention$": 24,
    r"head_dim$|^(kv_channels|d_head|dim_head|hc_lowrank|router_hidden_size|floor_scale)$": 32,
    r"^hidden_size_per_layer|^attention_chunk_size$|_n_floor$|^query_pre_attn": 32,
    r"(moe|shared|expert)\w*_(intermediate|hidden)_size$|lora_rank$|^position_embedding_size$": 64,
    r"(hidden|intermediate|embedding|feed_forward)_size(_mlp)?$|^d_(model|inner)$|^n_embd$": 128,
    r"(emb|embed|embedding|ffn|proj|projection|output|input)_dims?$|^(lru_width|dff|dim_ff)$": 128,
    r"^(original_)?max_position_embeddings$": 512,
}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_MIXED = {"layer_types": [_SLIDING, _FULL] * 2}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_EXPERT_GROUPS = {"num_experts": 8, "num_experts_per_token": 2, "num_expert_group": 2}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32}
_GEMMA4 = _MIXED | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
_GRID = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
# What a type's default config leaves unset, or what would not shrink with the rest.
_SETTINGS = {
    "bailing_hybrid": _EXPERT_GROUPS
    | {"layer_group_size": 2, "linear_head_dim": 32, "linear_num_heads": 4},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "blenderbot": {"max_position_embeddings": 512},
    "blt_local_decoder": {"hidden_size_global": 128},
    "blt_local_encoder": {"hidden_size_global": 128},
    "cohere_compass_text": {"rope_parameters": dict.fromkeys((_SLIDING, _FULL), _GRID)},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": _ROUTED | {"n_group": 2, "topk_group": 1},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "partial_rotary_factor": 0.5,
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": _ROUTED | {"n_routed_experts": 8, "n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 48},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 250, "<image>": 251}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 256},
    "gemma3n_text": _MIXED | {"intermediate_size": 128, "activation_sparsity_pattern": [0.9] * 4},
    "gemma4_text": _GEMMA4 | {"num_kv_shared_layers": 2},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA2 | {"layer_types": [_LINEAR, _FULL] * 2},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_pool_size": 64, "index_compression": 4},
    "laguna": _MIXED | {"num_attention_heads_per_layer": [6, 4] * 2},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", _FULL] * 2},
    "longcat_flash": {"num_layers": 2, "qk_head_dim": 48},
    "mamba2": {"num_heads": 8},
    "mellum": _MIXED,
    "mimo_v2_flash": {"head_dim": 48},
    "minimax_m3_vl_text": {"layer_types": [_FULL, "minimax_m3_sparse"] * 2, "index_n_heads": 2},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": (64, 64), "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "attention_hidden_size": 256}
    | {"attention_head_dim": 64},
}
# Types of which no tiny checkpoint can be made here, and why.
UNTRIED = {
    "dots3_note": "Its towers don't shrink. The text half is `dots3_note_text`",
    "gemma3n": "Its tower needs timm. The text half is `gemma3n_text`",
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], "It only drafts for another"),
    **dict.fromkeys(["musicgen", "musicgen_melody"], "It writes audio"),
}


def _smaller(config, is_text=True):
    """The arguments for a small config of the same class."""
    values, small = config.to_dict(), {}
    keys = [each.name for each in dataclasses.fields(config)]
    for key in keys:
        value, inner = values.get(key), vars(config).get(key)
        size = next((size for pattern, size in _SIZES.items() if re.search(pattern, key)), None)
        if isinstance(inner, transformers.PreTrainedConfig):
            small[key] = _smaller(inner, is_text and key == "text_config")
            small[key] |= {"model_type": inner.model_type} if inner.model_type else {}
        elif type(value) is int and size and value > size:
            small[key] = 1 if size == LAYERS and "layer" in key and not is_text else size
        elif re.search("_token_(id|index)$", key) and value and max(_listed(value)) >= VOCAB:
            small[key] = 0 if key == "pad_token_id" else VOCAB - 1 - len(small) % 16
    one_each = values.get("num_key_value_heads") == values.get("num_attention_heads")
    if "num_key_value_heads" in small and (one_each or "kv_lora_rank" in values):
        small["num_key_value_heads"] = 4
    if is_text:
        return _with_text_settings(config, keys, small)
    return small | _SETTINGS.get(config.model_type, {})


def _listed(value):
    return value if isinstance(value, list) else [value]


def _with_text_settings(config, keys, small):
    values = config.to_dict()
    if "head_dim" in keys and values.get("head_dim") is None:
        small["head_dim"] = 32
    elif "head_dim" in small and values["head_dim"] == values.get("qk_rope_head_dim"):
        small["head_dim"] = 16
    if "'factor'" in str(values.get("rope_parameters")):  # Its scaling is for the full length.
        small = {key: x for key, x in small.items() if "max_position" not in key}
    small |= {key: 0.06 for key in ("initializer_range", "init_std") if key in keys}
    small |= {"is_decoder": True} if "is_decoder" in keys else {}
    small |= _SETTINGS.get(config.model_type, {})
    made = {}
    with suppress(Exception):
        made = type(config)(**copy.deepcopy(small)).to_dict()
    for key in {"layer_types", "mlp_layer_types", "layers_block_type"} & set(keys) - set(small):
        kinds = list(dict.fromkeys(values.get(key) or ()))
        if set(kinds) - set(made.get(key) or ()):  # So few layers would miss a kind.
            small[key] = [kinds[0]] * (LAYERS - len(kinds)) + kinds
    return small


def tiny_model(model_type, **settings):
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default)(**_smaller(default) | settings)
    wrapped = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    kind = (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        size = kind.from_config(copy.deepcopy(config)).num_parameters()
    assert size < 40e6, f"{model_type} still has {size:,} parameters."
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for tensor in model.parameters():  # So that norms, biases and closed gates count too.
        if not tensor.data.abs().lt(1e6).all():
            tensor.data.normal_(0, 0.06)
        elif tensor.numel() and (tensor.ndim < 2 or tensor.min() == tensor.max()):
            tensor.data += 0.08 * torch.randn_like(tensor)
    return model


@cache
def tiny(model_type, **settings):
    """A model, and a folder that holds it. Don't change either."""
    model, folder = tiny_model(model_type, **settings), tempfile.mkdtemp(prefix=f"{model_type}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    model.save_pretrained(folder)
    return model, folder


def engine(folder, **arguments):
    return start(folder, **LIMITS | {"skip_tokenizer_init": True} | arguments)


@torch.no_grad()
def errors(model, output):
    """In each logprob of an output, against the model's own forward pass."""
    prompt, completion = output.prompt_token_ids, output.outputs[0]
    ids = torch.tensor([[*prompt, *completion.token_ids]])
    expected = model(input_ids=ids, use_cache=False).logits[0].float().log_softmax(-1)
    rows = [*enumerate((output.prompt_logprobs or [])[1:])]
    rows += enumerate(completion.logprobs, len(prompt) - 1)
    gaps = [x.logprob - expected[i, token] for i, row in rows for token, x in row.items()]
    return torch.stack(gaps).abs()


def greatest_error(model, output):
    return errors(model, output).max().item()


def check(llm, model, tolerance=2e-3):
    """Batched, chunked and past the windows, and then on a prefix that may be cached."""
    inputs = [{"prompt_token_ids": ids} for ids in random_prompts(70, 2, 19, vocab_size=230)]
    outputs = llm.generate(inputs, greedy(4, logprobs=3, prompt_logprobs=1), use_tqdm=False)
    outputs += llm.generate(inputs[:1], greedy(2, logprobs=3), use_tqdm=False)
    for output in outputs:
        assert greatest_error(model, output) < tolerance


def how_it_runs(model_type):
    """Its row of the table. One that runs is also held to Transformers."""
    if model_type in UNTRIED:
        return "Not tried", UNTRIED[model_type]
    model, folder = tiny.__wrapped__(model_type)
    try:
        llm = engine(folder, enforce_eager=True)
    except CheckpointError as error:
        return "Refused", _sentence(re.search("in this engine: (.*)\\. It needs", str(error))[1])
    finally:
        shutil.rmtree(folder)
    with llm:
        check(llm, model)
        if llm.model_config.architecture != "fallback":
            return "Native", ""
        (why,) = llm.apply_model(lambda model: "" if model.batches else model.why_serial)
    return ("Fallback, one at a time", _sentence(why)) if why else ("Fallback", "")


def _sentence(reason):
    return reason[0].upper() + reason[1:].partition(" (")[0]


def documented():
    rows = re.findall(r"^\| `(.+)` \| (.+) \| ?(.*?) \|$", DOC.read_text(), flags=re.M)
    return {model_type: (how, why) for model_type, how, why in rows}


if __name__ == "__main__":
    rows = (" | ".join([f"| `{each}`", *how_it_runs(each)]).rstrip() + " |\n" for each in TYPES)
    DOC.write_text(re.sub(r"(^\| `.*\n)+", lambda _: "".join(rows), DOC.read_text(), flags=re.M))
