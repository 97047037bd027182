"""The language model of a checkpoint that has encoders for images or audio too."""

from typing import Any

from vllm.api import CausalLM

# Published checkpoints have `language_model.model.layers`, or else `model.language_model.layers`.
_PREFIXES = {r"^language_model\.|(?<=^model\.)language_model\.": ""}
_ENCODERS = (
    r"^(model\.)?(visual|vision_tower|vision_model|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|mm_projector)\."
)


class TextHalf(CausalLM):
    """A family's first base. The family is given the text's config, and the text's tensors under
    the names that they have in a checkpoint with no encoder, which it loads as well.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.renames = _PREFIXES | dict(cls.renames)
        cls.ignored = (*cls.ignored, _ENCODERS)

    def __init__(self, config: Any) -> None:
        super().__init__(text_config(config))


def text_config(config: Any) -> Any:
    """Either config may tie the head. A stored head that isn't a copy is used in any case."""
    text = config.get_text_config()
    text.tie_word_embeddings = any(getattr(x, "tie_word_embeddings", False) for x in (config, text))
    return text
