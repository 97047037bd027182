"""Tiny models of the families whose prompts are held to Transformers' whole processors.

Their files are spelled as the published ones. Without torchvision, Transformers has no video
processors, so the processors here are put together by hand.
"""

import json
import sys
from pathlib import Path

import pytest
import transformers

from support.tokenizers import byte_level_tokenizer
from support.vision import _TEXT, END, FIRST_SPECIAL, IMAGE, START, VIDEO

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 3, "patch_size": 4}
_DELTA = {  # A gated delta net, attention, and another gated delta net.
    **{"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 64},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 16},
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
}
_QWEN3 = {
    **{"num_hidden_layers": 3, "head_dim": 64, "rope_theta": 500.0},
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True}
    | {"mrope_section": [12, 10, 10]},
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_EXPERTS |= {"tie_word_embeddings": False}
_GEMMA = {"head_dim": 64, "sliding_window": 24, "pad_token_id": 2}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "vocab_size_per_layer_input": _TEXT["vocab_size"]}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 3, "head_dim": 16, "position_embedding_size": 600}
_GEMMA4_TOWER |= {"patch_size": 2, "pooling_kernel_size": 2}
_GEMMA4_TOWER |= {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}


def _qwen(model_type, text, taps=()):
    """A token is 8 pixels square."""
    tower = {"hidden_size": 48, "intermediate_size": 80, "depth": 3, "num_heads": 2}
    tower |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 25}
    tower |= {"deepstack_visual_indexes": list(taps)}
    ids = {"vision_start_token_id": START, "vision_end_token_id": END}
    ids |= {"image_token_id": IMAGE, "video_token_id": VIDEO}
    return model_type, {"text_config": _TEXT | text, "vision_config": tower, **ids}


def _gemma4(text, tower, model_type="gemma4"):
    ids = {"boi_token_id": START, "image_token_id": IMAGE, "eoi_token_id": END}
    return model_type, {"text_config": _TEXT | _GEMMA4 | text, "vision_config": tower, **ids}


WITH_PROCESSORS = {
    "qwen3-vl": _qwen("qwen3_vl", _QWEN3, taps=[0, 1]),
    "qwen3-vl-moe": _qwen("qwen3_vl_moe", _QWEN3 | _EXPERTS | {"mlp_only_layers": [1]}, taps=[1]),
    "qwen3.5-vision": _qwen("qwen3_5", _DELTA),
    "gemma3-vision": (  # An image is 16 tokens.
        "gemma3",
        {
            "text_config": _TEXT | _GEMMA | {"sliding_window_pattern": 2, "num_hidden_layers": 3},
            "vision_config": _TOWER | {"image_size": 32, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            **{"boi_token_index": START, "image_token_index": IMAGE, "eoi_token_index": END},
        },
    ),
    "gemma4-vision": _gemma4(  # An image is up to 70 tokens, so it outgrows the window.
        {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 1}
        | {
            "layer_types": [
                "sliding_attention",
                "full_attention",
                "sliding_attention",
                "full_attention",
            ]
        },
        _GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4-e-vision": _gemma4(
        {"hidden_size_per_layer_input": 16}, _GEMMA4_TOWER | {"use_clipped_linears": True}
    ),
    "gemma4-unified": _gemma4(
        {"use_bidirectional_attention": "vision", "sliding_window": 80, "num_hidden_layers": 4}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
        {"patch_size": 2, "pooling_kernel_size": 2, "mm_posemb_size": 70}
        | {"mm_embed_dim": 48, "output_proj_dims": 48},
        "gemma4_unified",
    ),
    "mistral3-vision": (  # A token is 8 pixels square.
        "mistral3",
        {
            "text_config": _TEXT | {"model_type": "mistral", "head_dim": 64},
            "vision_config": _TOWER | {"image_size": 52, "hidden_act": "silu", "rope_theta": 50.0},
            "image_token_index": IMAGE,
            "tie_word_embeddings": False,
        },
    ),
}

_QWEN_SIZES = {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2, **_HALVES}
_GEMMA4_SIZES = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
# By the start of a family's name: the tokens from START on, the placeholder, and the files.
_FILES = {
    "qwen": (
        ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "preprocessor_config.json": _QWEN_SIZES
            | {"size": {"longest_edge": 4096, "shortest_edge": 256}},
            "video_preprocessor_config.json": _QWEN_SIZES
            | {"size": {"longest_edge": 8192, "shortest_edge": 512}},
        },
    ),
    "gemma3": (
        ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
        "<start_of_image>",
        {
            "preprocessor_config.json": _HALVES
            | {"size": {"height": 32, "width": 32}, "resample": 2, "do_pan_and_scan": None}
        },
    ),
    "gemma4": (
        ["<|image>", "<|image|>", "<image|>", "<|video|>"],
        "<|image|>",
        {"processor_config.json": {"image_processor": _GEMMA4_SIZES}},
    ),
    "mistral": (
        ["[IMG_BREAK]", "[IMG]", "[IMG_END]"],
        "[IMG]",
        {"preprocessor_config.json": {"patch_size": 4, "size": {"longest_edge": 52}}},
    ),
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}"
    "{{ '<|vision_start|><|video_pad|><|vision_end|>' if part.type == 'video' }}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}<|start|>assistant"
)


def _files(family):
    return next(files for start, files in _FILES.items() if family.startswith(start))


def placeholder(family):
    return _files(family)[1]


def save_processor_files(folder, family):
    tokens, mark, files = _files(family)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(
        ["\n\n", "\n\n\n", "\n\n\n\n", "\n" * 5, ":<"]
    )  # They span an image's edge.
    fillers = [f"<unused{i}>" for i in range(len(tokenizer), FIRST_SPECIAL)]
    tokenizer.add_tokens([*fillers, *tokens], special_tokens=True)
    tokenizer.chat_template, tokenizer.pad_token = _TEMPLATE.replace("IMAGE", mark), "</s>"
    tokenizer.save_pretrained(folder)
    for name, settings in files.items():
        Path(folder, name).write_text(json.dumps(settings))


def case_of(family, device="cpu", **fields):
    from support.checkpoints import checkpoint
    from vllm.testing import ImageOracle, VisionCase

    folder = checkpoint(family)
    oracle = ImageOracle(folder, transformers_processor(folder, family))
    fields = {"tolerance": 2e-4, "arguments": {"device": device}, **fields}
    return VisionCase(folder, oracle, placeholder(family), **fields)


def transformers_processor(folder, family):
    names = _files(family)[0]
    extras = dict(zip(("boi_token", "image_token", "eoi_token"), names, strict=False))
    extras |= {"boa_token": "<|start|>", "eoa_token": "<|end|>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, **{"extra_special_tokens": extras} if "gemma" in family else {}
    )

    def make(kind, images, **others):
        unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: 0})
        return unchecked(
            image_processor=images.from_pretrained(folder), tokenizer=tokenizer, **others
        )

    if family.startswith("qwen"):
        return make(transformers.Qwen3VLProcessor, transformers.Qwen2VLImageProcessorPil)
    if family.startswith("gemma3"):
        images = transformers.Gemma3ImageProcessorPil
        return make(transformers.Gemma3Processor, images, image_seq_length=16)
    if family.startswith("gemma4"):
        pytest.importorskip(
            "transformers.models.gemma4.processing_gemma4"
        )  # 5.17's needs torchvision.
        absent = {"feature_extractor": None, "video_processor": None}
        images = _LargePatches if "unified" in family else transformers.Gemma4ImageProcessorPil
        return make(transformers.Gemma4Processor, images, **absent)
    from transformers.models.pixtral import image_processing_pil_pixtral as plain

    with pytest.MonkeyPatch.context() as patch:  # It imports one function that both modules have.
        patch.setitem(sys.modules, plain.__name__.replace("_pil_", "_"), plain)
        from transformers.models.pixtral.processing_pixtral import PixtralProcessor

    sizes = {"patch_size": 4, "spatial_merge_size": 2}
    return make(PixtralProcessor, transformers.PixtralImageProcessorPil, **sizes)


class _LargePatches:
    """The unified models' own needs torchvision. Its patches are as large as a token."""

    @staticmethod
    def from_pretrained(folder):
        return transformers.Gemma4ImageProcessorPil.from_pretrained(
            folder, patch_size=4, pooling_kernel_size=1
        )
