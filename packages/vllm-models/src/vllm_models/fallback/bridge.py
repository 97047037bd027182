"""Calling a Transformers model's two halves, with a function of ours wherever tokens meet."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

IMPLEMENTATION = "vllm"
ATTENTION = "attention"

# Takes the name of the function that the model called, and that call's arguments.
Mix = Callable[..., Any]
_mix: ContextVar[Mix | None] = ContextVar("mix", default=None)


def attention_function(*args: Any, **options: Any) -> tuple[Tensor, None]:
    """From a module, queries, keys and values [1, heads, tokens, features], a mask and options."""
    mix = _mix.get()
    assert mix
    return mix(ATTENTION, *args, **options), None


# No mask function has this name, so Transformers builds no masks.
AttentionInterface.register(IMPLEMENTATION, attention_function)


class _Intercepted:
    """A function of a model's source file. Outside `mixing`, it does what it did before."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self.__wrapped__ = name, function

    def __call__(self, *args: Any, **options: Any) -> Any:
        if mix := _mix.get():
            return mix(self._name, *args, **options)
        return self.__wrapped__(*args, **options)


def intercept(model: Any, names: Collection[str]) -> dict[str, Callable[..., Any]]:
    """Route the model's calls of these functions to `mixing`. Returns their PyTorch versions."""
    originals = {}
    for file in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name in vars(file).keys() & names:
            if not isinstance(function := getattr(file, name), _Intercepted):
                setattr(file, name, _Intercepted(name, function))
            originals[name] = inspect.unwrap(function)
    return originals


@contextmanager
def mixing(mix: Mix) -> Iterator[None]:
    previous = _mix.set(mix)
    try:
        yield
    finally:
        _mix.reset(previous)


def call(module: Any, tokens: Tensor, positions: Tensor, mix: Mix) -> Any:
    """`tokens` are ids or embeddings, and `positions` are [tokens] or [axes, tokens]."""
    embedded = tokens.is_floating_point()
    given = {"inputs_embeds": tokens[None]} if embedded else {"input_ids": tokens[None].long()}
    with mixing(mix):
        return module(**given, position_ids=positions.unsqueeze(-2).long(), use_cache=False)


@contextmanager
def replaced(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if earlier:
            module.forward = earlier


class _Hidden:
    """In place of what the body of a model returns. All else that it might hold is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class Halves:
    def __init__(self, model: Any) -> None:
        """Models nest: the decoder is the innermost with the embedding, and none with the head."""
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        nested = {x: set(x.modules()) for x in model.modules() if isinstance(x, PreTrainedModel)}
        self._bodies = [x for x, parts in nested.items() if table in parts and head not in parts]
        self._with_head = [model, *(x for x, parts in nested.items() if head in parts)][-1]
        self.model, self.decoder = model, [model.base_model, *self._bodies][-1]

    def attend_by(self, implementation: str) -> None:
        """In the decoder. A tower keeps its own attention."""
        self.decoder.config._attn_implementation = implementation

    def hidden(self, tokens: Tensor, positions: Tensor, mix: Mix) -> Tensor:
        return call(self.decoder, tokens, positions, mix).last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Whatever the model does after its decoder, which may be to scale or cap."""
        with ExitStack() as stack:
            for body in self._bodies:
                stack.enter_context(replaced(body, lambda *_, **__: _Hidden(hidden[None])))
            counted = torch.empty(1, len(hidden), dtype=torch.long, device="meta")
            return self._with_head(input_ids=counted, use_cache=False).logits[0]
