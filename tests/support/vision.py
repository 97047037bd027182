"""Tiny models that read images, and pictures to show them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from support.tokenizers import byte_level_tokenizer

FIRST_SPECIAL = 384  # Random prompts stay below it.
START, IMAGE, END, VIDEO = range(FIRST_SPECIAL, FIRST_SPECIAL + 4)
_TEXT = {
    "vocab_size": FIRST_SPECIAL + 8,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_ENCODER = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4}
_CLIP = {"model_type": "clip_vision_model", "num_hidden_layers": 3, "num_attention_heads": 3}
_ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}
VISION = {
    "llava": (  # An image is 36 tokens.
        "llava",
        {
            "text_config": {**_TEXT, "model_type": "llama"},
            "vision_config": {**_ENCODER, **_CLIP, "image_size": 24},
            "image_token_index": IMAGE,
        },
    ),
    "qwen2.5-vl": (  # A token is 8 pixels square, and a window 3 tokens.
        "qwen2_5_vl",
        {
            "text_config": {**_TEXT, "rope_parameters": _ROPE},
            "vision_config": _ENCODER
            | {"depth": 3, "num_heads": 2, "out_hidden_size": 64}
            | {"window_size": 24, "fullatt_block_indexes": [1]},
            "vision_start_token_id": START,
            "image_token_id": IMAGE,
            "vision_end_token_id": END,
            "video_token_id": VIDEO,
        },
    ),
}
TILED = {  # A tile is 9 tokens, of 24 pixels square out of its 26.
    "smolvlm": (
        "idefics3",
        {
            "text_config": {**_TEXT, "model_type": "llama", "pad_token_id": 1},
            "vision_config": _ENCODER
            | {"num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 26},
            "image_token_id": IMAGE,
            "pad_token_id": 1,
            "scale_factor": 2,
            "tie_word_embeddings": False,
        },
    )
}
PLACEHOLDERS = {"llava": [IMAGE], "smolvlm": [IMAGE], "qwen2.5-vl": [START, IMAGE, END]}
_PROCESSORS = {
    "llava": {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}},
    "qwen2.5-vl": {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096, "image_std": [0.3] * 3},
    "smolvlm": {"size": {"longest_edge": 52}, "max_image_size": {"longest_edge": 26}},
}
_TEMPLATES = {
    # Like the real ones, the first takes only parts, and the second also strings.
    "llava": "{% for message in messages %}{{ message.role }}: "
    "{% for part in message.content if part.type == 'image' %}<image> {% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{% endfor %} assistant:",
    "qwen2.5-vl": "{% for message in messages %}<|start|>{{ message.role }} "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ '<img><image></img>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}<|start|>assistant",
}


def save_processor(folder, family):
    tokenizer = byte_level_tokenizer()
    fillers = [f"<unused{i}>" for i in range(len(tokenizer), FIRST_SPECIAL)]
    marks = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"] * (family in TILED)
    tokenizer.add_tokens([*fillers, "<img>", "<image>", "</img>", "<video>", *marks], True)
    tokenizer.chat_template = _TEMPLATES["llava" if family in TILED else family]
    tokenizer.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(_PROCESSORS[family]))


def picture(width, height, seed=0):
    """Blotches, which survive resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(content):
    content = content if isinstance(content, bytes) else saved(content)
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def ask_about(*urls, text="what is this"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
