"""Calling a Transformers model's two halves, with attention of our own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "vllm"

# From a module, its queries, keys and values [1, heads, tokens, features], a mask and options, to
# [1, tokens, heads, features].
Attend = Callable[..., Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


def attention_function(*args: Any, **options: Any) -> tuple[Tensor, None]:
    return _attend.get()(*args, **options), None


# No mask function has this name, so Transformers builds no masks.
AttentionInterface.register(IMPLEMENTATION, attention_function)


def call(module: Any, tokens: Tensor, positions: Tensor, attend: Attend) -> Any:
    """`tokens` are ids or embeddings, and `positions` are [tokens] or [axes, tokens]."""
    embedded = tokens.is_floating_point()
    given = {"inputs_embeds": tokens[None]} if embedded else {"input_ids": tokens[None].long()}
    previous = _attend.set(attend)
    try:
        return module(**given, position_ids=positions.unsqueeze(-2).long(), use_cache=False)
    finally:
        _attend.reset(previous)


@contextmanager
def replaced(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


class _Hidden:
    """In place of what the body of a model returns. All else that it might hold is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class Halves:
    def __init__(self, model: Any, has_tower: bool) -> None:
        self.model, self.decoder = model, model.get_decoder()
        self._body = model.base_model if has_tower else self.decoder

    def attend_by(self, implementation: str) -> None:
        """In the decoder. A tower keeps its own attention."""
        self.decoder.config._attn_implementation = implementation

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return call(self.decoder, tokens, positions, attend).last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Whatever the model does after its decoder, which may be to scale or cap."""
        with replaced(self._body, lambda *_, **__: _Hidden(hidden[None])):
            return self.model(use_cache=False).logits[0]
