"""Image-text models that no family has, on Transformers' processors, towers and decoders."""

from typing import ClassVar

import pytest
import transformers

from support.vision_families import case_of
from vllm.api import CheckpointError, PluginError
from vllm.testing import ImagePrompt, VisionSuite

pytestmark = pytest.mark.thorough

SIZES = {"intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {"vocab_size": 320, "hidden_size": 64, "num_key_value_heads": 2, **SIZES}
TOWER = {"hidden_size": 32, "image_size": 16, "patch_size": 4, **SIZES}
SQUARE = {"height": 16, "width": 16}
PINPOINTS = [[16, 32], [32, 16], [32, 32]]


class OnTransformers(VisionSuite):
    arguments: ClassVar = {"model_impl": "auto", "device": "cpu"}

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def default_processor(cls, case):
        """With torchvision, that is not the one on Pillow."""
        case.oracle.processor = transformers.AutoProcessor.from_pretrained(case.model)

    def test_it_is_the_fallback(self, case, llm):
        assert llm.model_config.architecture == "fallback"
        with pytest.raises(PluginError, match="not supported with model_impl"):
            case.start(model_impl="vllm")


class TestLlavaNext(OnTransformers):
    """Its features have a learned newline among them."""

    config: ClassVar = {
        "model_type": "llava_next",
        "text_config": {"model_type": "mistral", "sliding_window": 24, **TEXT},
        "vision_config": {"model_type": "clip_vision_model", **TOWER},
        "image_grid_pinpoints": PINPOINTS,
        "image_token_index": 258,
    }

    @classmethod
    def make_processor(cls, tokenizer):
        images = transformers.LlavaNextImageProcessorPil(
            size={"shortest_edge": 16}, crop_size=SQUARE, image_grid_pinpoints=PINPOINTS
        )
        features = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaNextProcessor(images, tokenizer, patch_size=4, **features)


class TestLlavaWithSiglip(OnTransformers):
    config: ClassVar = {
        "model_type": "llava",
        "text_config": {"model_type": "qwen2", "tie_word_embeddings": True, **TEXT},
        "vision_config": {"model_type": "siglip_vision_model", **TOWER},
        "vision_feature_select_strategy": "full",
        "image_token_index": 258,
    }

    @classmethod
    def make_processor(cls, tokenizer):
        images = transformers.SiglipImageProcessorPil(size=SQUARE)
        return transformers.LlavaProcessor(
            images, tokenizer, patch_size=4, vision_feature_select_strategy="full"
        )


class TestQwen2VL(OnTransformers):
    """With M-RoPE."""

    tokens = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
    placeholder = "".join(tokens[:3])
    config: ClassVar = {
        "model_type": "qwen2_vl",
        "text_config": TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        "vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
        | {"patch_size": 4},
        **{"vision_start_token_id": 258, "image_token_id": 259, "video_token_id": 261},
    }

    @classmethod
    def make_processor(cls, tokenizer):
        pytest.importorskip("torchvision")
        images = transformers.Qwen2VLImageProcessor(patch_size=4, min_pixels=256, max_pixels=4096)
        return transformers.Qwen2VLProcessor(
            images, tokenizer, transformers.Qwen2VLVideoProcessor()
        )


@pytest.mark.parametrize(
    ("family", "cause"),
    [("qwen3-vl", "decoder also takes deepstack"), ("gemma3-vision", "isn't causal within")],
)
def test_a_model_whose_images_would_be_misread_is_refused(family, cause, monkeypatch):
    case = case_of(family, arguments={"model_impl": "transformers", "device": "cpu"})
    loaded = case.oracle.processor
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lambda *_, **__: loaded)
    with pytest.raises(CheckpointError, match=f"{cause}.*language_model_only"):
        case.start()
    with case.start(language_model_only=True) as llm:
        case.check(llm, [ImagePrompt("only some text, which is longer than the window")])
