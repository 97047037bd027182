"""Kimi K2.5 and later: K2, which is a DeepSeek-V3, beside a vision tower."""

from typing import Any

from vllm_models.deepseek import DeepseekV3
from vllm_models.text_half import TextHalf

_NOT_OF_THE_TEXT = "text_config", "vision_config"


class KimiK25(TextHalf, DeepseekV3):
    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Only the text's config is read, as Transformers' releases differ about the tower's."""
        outer = {k: x for k, x in values.items() if k not in _NOT_OF_THE_TEXT and x is not None}
        text = values.get("text_config") or {}
        return super().translate_config(text | outer | {"model_type": "kimi_k2"})
