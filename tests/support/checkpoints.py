"""Tiny random checkpoints, built by Transformers with no network."""

import atexit
import json
import re
import shutil
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from support.tokenizers import byte_level_tokenizer
from support.twins import DISGUISES, disguise
from support.vision import FIRST_SPECIAL, IMAGE, TILED, VIDEO, VISION, save_processor
from support.vision_families import WITH_PROCESSORS, save_processor_files
from vllm.testing import case
from vllm.testing.case import random_prompts as random_prompts

VOCAB_SIZE = 384  # Past the tokenizer's, as in real models.
CONTEXT = 512
BOS, EOS = 0, 1

_DENSE = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_SPARSE = {**_DENSE, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_ORIGINAL = {"original_max_position_embeddings": 128}
_CHUNKS = {"chunk_size": 96, "local_size": 32, "original_max_position_embeddings": 96}
_UNGROUPED = {**_DENSE, "num_key_value_heads": 4}
_UNPADDED = {**_DENSE, "head_dim": 16, "pad_token_id": None}
_GEMMA = {**_UNPADDED, "sliding_window": 24, "query_pre_attn_scalar": 12}
_GEMMA4 = {
    **_UNPADDED,
    **{"sliding_window": 24, "global_head_dim": 32, "final_logit_softcapping": 9.0},
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_OPT = {**_UNGROUPED, "ffn_dim": 160}
_NEOX = {key: value for key, value in _DENSE.items() if key != "num_key_value_heads"}
_DELTA = {  # A gated delta net, attention, and another gated delta net.
    **_DENSE,
    **{"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 16},
}
_DELTA_SPARSE = _SPARSE | _DELTA | {"shared_expert_intermediate_size": 48}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
}
_ROUTED = {
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
    **{"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, "first_k_dense_replace": 1},
}
_DEEPSEEK = {
    **_UNGROUPED,
    **{"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 24},
    **_ROUTED,
}

_NEMOTRON = {
    **_UNPADDED,
    **{"mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16},
    **{"n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5},
    **{"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 96, "chunk_size": 16},
}


def _rope(rope_type="default", rope_theta=1e4, **values):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": rope_theta, **values}}


def _llama(rope_type, **scaling):
    rope = {"rope_type": rope_type, "rope_theta": 5000.0, **scaling}
    return "llama", {**_DENSE, "rope_parameters": rope}


def _mistral3(**text):
    """Prompts reach several of the query scale's periods."""
    yarn = {"type": "yarn", "rope_theta": 1e4, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    yarn |= {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
    tower = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "patch_size": 2}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4}
    text |= {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS}
    text |= {"rope_parameters": yarn}
    whole = {"tie_word_embeddings": False, "image_token_index": VOCAB_SIZE}  # In no prompt.
    return "mistral3", {"text_config": text, "vision_config": tower, **whole}


# name: (model type, config values). For a row of `support.twins`, they describe its twin.
FAMILIES = {
    "llama": _llama("default"),
    "llama-tied-biased": (
        "llama",
        {**_DENSE, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-linear": _llama("linear", factor=2.0),
    "llama-llama3": _llama(
        "llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL
    ),
    "llama-yarn": _llama("yarn", factor=4.0, **_ORIGINAL),
    # These two depend on the length. `vllm.testing.Oracle` says how they are compared.
    "llama-dynamic": (
        "llama",
        _llama("dynamic", factor=4.0)[1] | {"max_position_embeddings": 128},
    ),
    "llama-longrope": _llama(
        "longrope",
        factor=4.0,
        short_factor=[1 + i / 8 for i in range(8)],
        long_factor=[2 + i / 2 for i in range(8)],
        **_ORIGINAL,
    ),
    "mistral": ("mistral", {**_DENSE, "sliding_window": 24}),
    "qwen2": ("qwen2", _DENSE),
    "qwen2-windowed": (  # The first layer sees everything, and the second has a window.
        "qwen2",
        {**_DENSE, "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {**_DENSE, "head_dim": 32, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}),
    "mamba": ("mamba", {"hidden_size": 64, "num_hidden_layers": 2, "use_bias": True}),
    "jamba": (  # Mamba, attention with experts, and Mamba.
        "jamba",
        _DENSE
        | {"num_hidden_layers": 3, "attn_layer_period": 2, "attn_layer_offset": 1}
        | {"num_experts": 4, "use_mamba_kernels": False},
    ),
    "mamba2": (
        "mamba2",
        {"hidden_size": 64, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 16, "n_groups": 2}
        | {"state_size": 24, "chunk_size": 16, "use_bias": True, "time_step_limit": [0.01, 0.1]},
    ),
    "nemotron-h": (
        "nemotron_h",
        _NEMOTRON | {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4},
    ),
    "nemotron-h-latent": (
        "nemotron_h",
        _NEMOTRON
        | {"hybrid_override_pattern": "*-EM", "num_hidden_layers": 4, "moe_latent_size": 32}
        | {"n_groups": 1, "n_group": 4, "topk_group": 2},
    ),
    "ministral3": _mistral3(model_type="ministral3", head_dim=32, **_DENSE),
    "mistral4": _mistral3(model_type="mistral4", q_lora_rank=48, **_DEEPSEEK),
    "lfm2": (
        "lfm2",
        _DENSE
        | {"full_attn_idxs": [0], "block_ff_dim": 200, "block_multiple_of": 32, "conv_bias": True},
    ),
    "lfm2-moe": (
        "lfm2_moe",
        _SPARSE
        | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
        | {"routed_scaling_factor": 1.5},
    ),
    "mixtral": ("mixtral", {**_DENSE, "num_local_experts": 4, "sliding_window": 24}),
    "qwen2-moe": (
        "qwen2_moe",
        {**_SPARSE, "shared_expert_intermediate_size": 160, "mlp_only_layers": [1]},
    ),
    "qwen3-moe": ("qwen3_moe", {**_SPARSE, "head_dim": 32, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", _DELTA | _MROPE | {"tie_word_embeddings": True}),
    "qwen3.5-moe-with-vision": ("qwen3_5_moe_text", _DELTA_SPARSE | _MROPE),
    "qwen3-next": (
        "qwen3_next",
        _DELTA_SPARSE | {"mlp_only_layers": [1], "partial_rotary_factor": 0.25, "rope_theta": 1e7},
    ),
    "deepseek-v2": (
        "deepseek_v2",
        _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        _DEEPSEEK
        | {"q_lora_rank": 48}
        | _rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.7, **_ORIGINAL),
    ),
    "kimi-k2.5": ("deepseek_v3", _DEEPSEEK | {"q_lora_rank": 48, "n_group": 1, "topk_group": 1}),
    "glm": ("glm", _UNPADDED),
    "glm4": ("glm4", _UNPADDED),
    "glm4-moe": (
        "glm4_moe",
        _DENSE | _ROUTED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", _DEEPSEEK | {"q_lora_rank": 48}),
    "minimax-m2": (
        "minimax_m2",
        _UNPADDED
        | {"num_local_experts": 6, "num_experts_per_tok": 3}
        | _rope(partial_rotary_factor=0.5),
    ),
    "gpt-oss": (
        "gpt_oss",
        _UNPADDED
        | {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 24}
        | _rope("yarn", factor=4.0, truncate=False, **_ORIGINAL),
    ),
    "gemma": ("gemma", _UNPADDED),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"sliding_window_pattern": 2}),
    "gemma3-with-vision": (
        "gemma3_text",
        _GEMMA
        | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 48},
    ),
    "gemma4-e": (  # The last two layers read the caches of the first two.
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True},
    ),
    "llama4": (  # Chunks, RoPE and a dense MLP; and then none of them, but experts.
        "llama4_text",
        _UNPADDED
        | {"attention_chunk_size": 24, "no_rope_layers": [1, 0], "floor_scale": 20}
        | {"num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 96}
        | _rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    ),
    "command-r": ("cohere", _DENSE | {"logit_scale": 0.5}),
    "command-r-plus": ("cohere", _DENSE | {"logit_scale": 0.75, "use_qk_norm": True}),
    "olmo": ("olmo", _DENSE | {"clip_qkv": 1.5}),
    "gpt-neox": ("gpt_neox", _NEOX | {"rotary_pct": 0.5}),
    "gpt-neox-serial": ("gpt_neox", _NEOX | {"rotary_pct": 1.0, "use_parallel_residual": False}),
    "opt": ("opt", _OPT),
    "opt-350m": ("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 48}),
    "phi3": (
        "phi3",
        _DENSE
        | {"pad_token_id": None, "sliding_window": 24, **_ORIGINAL}
        | _rope("longrope", short_factor=[1.0] * 8, long_factor=[2 + i / 2 for i in range(8)]),
    ),
    "minicpm": (
        "granite",
        _DENSE
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
        | {"attention_multiplier": 0.25, "rms_norm_eps": 0.01, "tie_word_embeddings": True},
    ),
    "chatglm2": (
        "glm",
        _UNPADDED | {"num_key_value_heads": 4} | _rope("linear", factor=4.0),
    ),
    "chatglm3": ("glm", _UNPADDED | _rope(rope_theta=5e5)),
    "internlm": (
        "llama",
        _llama("dynamic", factor=4.0)[1] | {"max_position_embeddings": 128, "attention_bias": True},
    ),
    "internlm2": _llama("linear", factor=2.0),
    # No plugin has these two, so they run on Transformers' code.
    "olmoe": ("olmoe", _DENSE | {"num_experts": 4, "num_experts_per_tok": 2}),
    "cohere2": (
        "cohere2",
        _DENSE | {"sliding_window": 24, "sliding_window_pattern": 2, "logit_scale": 0.75},
    ),
    "baichuan": ("llama", _UNGROUPED),
    "baichuan2-alibi": ("llama", _UNGROUPED | {"alibi": True}),  # See `support.oracle`.
    "baichuan-m1": (  # The second layer has a window, and twice the heads at half the size.
        "llama",
        _DENSE
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "conv_window": 2}
        | {"num_swa_attention_heads": 4, "num_swa_key_value_heads": 2}
        | {"sliding_window": 24, "sliding_window_layers": [1]}
        | _rope(rope_theta=1e6),
    ),
    "qwen2-dual-chunk": ("qwen2", _DENSE | {"dual_chunk_attention_config": _CHUNKS}),
    **VISION,
    **TILED,
    **{name: WITH_PROCESSORS[name] for name in ("qwen3-vl", "qwen3-vl-moe")},
}

RECURRENT = {"qwen3.5", "qwen3.5-moe-with-vision", "qwen3-next"} | {"mamba", "jamba", "baichuan-m1"}


def random_model(family, **overrides):
    """A float32 model in which every tensor matters, norms and biases included."""
    model_type, values = FAMILIES.get(family) or WITH_PROCESSORS[family]
    values = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, **values}
    model = case.random_model({"model_type": model_type} | values | overrides)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.named_parameters():
        if name.endswith(("dt_proj.bias", "mixer.dt_bias")):  # Small steps make a long memory.
            tensor.data -= 4
        if name.endswith("linear_attn.dt_bias"):  # From a short memory to a long one.
            tensor.data -= torch.linspace(0, 6, len(tensor))
        is_delta = "linear_num_key_heads" in values.get("text_config", values)
        less_one = is_delta or ("gemma" in model_type and "4" not in model_type)  # Stored gains.
        if less_one and "norm" in name and not re.search("linear_attn|visual|vision_tower", name):
            tensor.data -= 1
        if family in WITH_PROCESSORS and "gemma4" in family and name.endswith("k_norm.weight"):
            tensor.data /= 4  # Its scores have no other scale.
        if name.endswith(("router.scale", "per_expert_scale")):
            tensor.data += 1
        if name.endswith(("q_norm.weight", "k_norm.weight")) and tensor.ndim == 2:
            tensor.data += 1
        if name == "lm_head.weight" and family in ("baichuan2-alibi", "baichuan-m1"):
            tensor.data /= tensor.data.norm(dim=1, keepdim=True)
    for name, tensor in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            tensor.normal_(0, 0.2, generator=generator)
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.4, 1.4, generator=generator)
        if name.endswith(("put_min", "put_max", "std_bias", "std_scale")):
            tensor.uniform_(1, 2, generator=generator).mul_(-1 if name.endswith("min") else 1)
    if family in VISION | TILED | WITH_PROCESSORS:  # So that it never writes a placeholder.
        head = model.lm_head.weight.data  # It may be the embedding too.
        head[[IMAGE, VIDEO] if family in WITH_PROCESSORS else slice(FIRST_SPECIAL, None)] = 0
    return model.eval()


def save_checkpoint(folder, family="llama", *, pickled=False, shards=1, **overrides):
    """Write a model and its tokenizer to `folder`. `overrides` are config values."""
    folder, model = Path(folder), random_model(family, **overrides)
    size = sum(tensor.nbytes for tensor in model.parameters())
    if family in DISGUISES:
        model.save_pretrained(folder / "twin")
        disguise(family, folder)
    else:
        model.save_pretrained(folder, max_shard_size=size // shards if shards > 1 else 2 * size)
    if pickled:
        _convert_to_pickles(folder)
    byte_level_tokenizer().save_pretrained(folder)
    if family in VISION | TILED:
        save_processor(folder, family)
    if family in WITH_PROCESSORS:
        save_processor_files(folder, family)
    return str(folder)


@cache
def checkpoint(family="llama"):
    """The folder of a checkpoint that the whole test run shares. Don't change its files."""
    folder = tempfile.mkdtemp(prefix=f"tiny-{family}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save_checkpoint(folder, family)


def copy_checkpoint(folder, family="llama"):
    return str(shutil.copytree(checkpoint(family), folder, dirs_exist_ok=True))


def edit_json(path, remove=(), **values):
    content = json.loads(Path(path).read_text()) | values
    Path(path).write_text(json.dumps({key: x for key, x in content.items() if key not in remove}))


@contextmanager
def edit_tensors(folder, name="model.safetensors"):
    """A file's tensors, which are written back."""
    from safetensors.torch import load_file, save_file

    tensors = {key: tensor.clone() for key, tensor in load_file(Path(folder, name)).items()}
    yield tensors
    save_file(tensors, Path(folder, name), {"format": "pt"})


def _convert_to_pickles(folder):
    from safetensors.torch import load_file

    def renamed(name):
        return f"pytorch_{name}".replace(".safetensors", ".bin")

    for path in list(folder.glob("*.safetensors")):
        torch.save(load_file(path), folder / renamed(path.name))
        path.unlink()
    for path in list(folder.glob("*.safetensors.index.json")):
        files = json.loads(path.read_text())["weight_map"]
        edit_json(path, weight_map={tensor: renamed(name) for tensor, name in files.items()})
        path.rename(folder / renamed(path.name))
