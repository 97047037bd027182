"""A request's options, with a model that embeds or classifies."""

from dataclasses import dataclass, replace
from typing import Any, Self

from vllm import checks

_ACTIVATION_NAMES = "use_activation", "normalize", "activation", "softmax"


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None  # Keep an embedding's first so many, if it was trained for that.
    # Normalize an embedding, or turn a classifier's logits into probabilities. None is the model's.
    use_activation: bool | None = None
    normalize: bool | None = None  # These three are its older spellings.
    activation: bool | None = None
    softmax: bool | None = None
    truncate_prompt_tokens: int | None = None  # Keep the first so many. -1 is as many as fit.
    truncation_side: str | None = None  # "left" keeps the last so many instead.
    # Which of the model's saved prompts goes before a text. None is its default, and "" is none.
    prompt_name: str | None = None
    task: str | None = None  # If set, a model that is made for another is refused.

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1)
        if (keep := self.truncate_prompt_tokens) is not None:
            self.truncate_prompt_tokens = checks.integer("truncate_prompt_tokens", keep, -1)
            if keep == 0:
                checks.refuse("truncate_prompt_tokens", 0, "at least 1, or -1")
        if self.truncation_side is not None:
            checks.choice("truncation_side", self.truncation_side, ("left", "right"))
        if self.prompt_name is not None:
            checks.text("prompt_name", self.prompt_name)
        for name in _ACTIVATION_NAMES:
            if (value := getattr(self, name)) is not None:
                checks.boolean(name, value)

    def clone(self, **changes: Any) -> Self:
        """A copy, checked again."""
        return replace(self, **changes)

    def activated(self, default: bool) -> bool:
        given = (getattr(self, name) for name in _ACTIVATION_NAMES)
        return next((value for value in given if value is not None), default)
