"""A model's flow of tensors, found by running it once before it has weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vllm.layers.attention import Attention
from vllm.layers.base import Layer
from vllm.layers.batch import Batch
from vllm.layers.model import CausalLM
from vllm.layers.recurrent import Recurrent

TOKENS = 3
_METADATA = {"__get__", "__len__", "dim", "is_contiguous", "is_floating_point", "numel", "size"}


@dataclass(eq=False)
class Value:
    tensor: Tensor  # Only its shape and type mean anything.
    maker: TracedCall | None = None  # None for the batch's tensors, and for parameters.
    # It comes from positions and plain parameters outside the blocks, which every stage has.
    everywhere: bool = True


@dataclass(eq=False)
class TracedCall:
    what: Layer | nn.Module | str  # A layer, a whole block, or the name of a function of PyTorch's.
    inputs: list[Value]
    blocks_before: int
    in_block: bool
    outputs: list[Value] = field(default_factory=list)
    result: Any = None  # The outputs, nested as they were returned.


class Outline(TorchFunctionMode):
    """Every call from a batch to its logits. Layers only answer with the shape of their result.

    `blocks` is the list of modules that the tokens go through in turn, if the model has one.
    """

    def __init__(self, model: CausalLM, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.calls: list[TracedCall] = []
        self.blocks = _find_blocks(model)
        self.block_calls: list[TracedCall] = []
        self._values: dict[int, Value] = {}  # By the tensor's `id`.
        self._dtype, self._watching, self._in_block = dtype, True, False
        for parameter in model.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(dtype)
        ids = torch.zeros(TOKENS, dtype=torch.int32, device=device)
        batch = Batch(ids, ids.clone(), {})
        self._values[id(ids)] = Value(ids, everywhere=False)
        with ExitStack() as stack:
            for layer in model.modules():
                if isinstance(layer, Layer):
                    vars(layer)["forward"] = partial(self._call_layer, layer)
                    stack.callback(vars(layer).pop, "forward")
            for block in self.blocks or ():
                stack.enter_context(block.register_forward_pre_hook(self._enter_block))
                stack.enter_context(
                    block.register_forward_hook(self._leave_block, with_kwargs=True)
                )
            with self:
                hidden = model(batch)
                self._note("result", [hidden, model.logits(hidden)], ())

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if self._watching and (name not in _METADATA or isinstance(result, Tensor)):
            self._note(name, [args, kwargs], args[0] if name == "__setitem__" else result)
        return result

    def _call_layer(self, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        if not (tensors := list(tensors_in([args, kwargs]))):
            raise TypeError(f"the flow inside its {type(layer).__name__} can't be followed")
        self._watching = False
        result = layer.outline(*tensors)
        if not tensors[0].is_floating_point():  # An embedding can't know the type yet.
            result = result.to(self._dtype)
        self._watching = True
        self._note(layer, tensors, result)
        return result

    def _enter_block(self, block: nn.Module, args: Any) -> None:
        self._in_block = True

    def _leave_block(self, block: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        inputs = self._find([args, kwargs])
        call = TracedCall(block, inputs, len(self.block_calls), True, self._find(result))
        call.result, self._in_block = result, False
        self.block_calls.append(call)

    def _note(self, what: Layer | str, arguments: Any, result: Any) -> None:
        call = TracedCall(what, self._find(arguments), len(self.block_calls), self._in_block)
        call.result = result
        plain = isinstance(what, str) and not self._in_block
        everywhere = plain and all(value.everywhere for value in call.inputs)
        for tensor in tensors_in(result):  # One that was changed in place is a new value.
            self._values[id(tensor)] = value = Value(tensor, call, everywhere)
            call.outputs.append(value)
        self.calls.append(call)

    def _find(self, nested: Any) -> list[Value]:
        return [self._values.setdefault(id(each), Value(each)) for each in tensors_in(nested)]


def tensors_in(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from tensors_in(item)


def _find_blocks(model: nn.Module) -> nn.ModuleList | None:
    def mixers(module: nn.Module) -> int:
        return sum(isinstance(each, Attention | Recurrent) for each in module.modules())

    lists, every = (x for x in model.modules() if isinstance(x, nn.ModuleList)), mixers(model)
    return next((each for each in lists if mixers(each) == every), None)
