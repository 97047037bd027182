"""Checks what a model's layers declare about their sharding, by running it with no weights.

First each layer answers with random numbers. Then, on one rank's part of the model, each answers
with that rank's shard of the same numbers. If the declarations are right, every layer is again
given what it was given at first, or the shard that it declares, whatever code lies between.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm.layers.base import Layer
from vllm.layers.batch import Batch
from vllm.layers.model import CausalLM
from vllm.sharding.split import Sharding

_TOKENS = 3
_RESULT = "the model's result"


class LayerCall(NamedTuple):
    name: str
    inputs: list[Tensor]
    result: Any


class Mismatch(NamedTuple):
    call_index: int  # Among the calls.
    reason: str


class _WrongInput(Exception):
    pass


def record(model: CausalLM) -> list[LayerCall]:
    """Every call of a layer, from a batch to its logits. It spoils `model`, as does `replay`."""
    calls: list[LayerCall] = []
    generator = torch.Generator().manual_seed(0)

    def random_like(like: Tensor) -> Tensor:
        if not like.is_floating_point():
            return torch.zeros_like(like)
        return torch.randn(like.shape, generator=generator)

    def answer(name: str, layer: Layer | None, inputs: list[Tensor]) -> Any:
        if not inputs:
            raise TypeError(f"the flow inside its {type(layer).__name__} can't be followed")
        result = tree_map_only(Tensor, random_like, layer.outline(*inputs)) if layer else None
        calls.append(LayerCall(name, [each.clone() for each in inputs], result))
        return tree_map_only(Tensor, torch.clone, result)

    _run(model, answer)
    return calls


def replay(
    model: CausalLM, shardings: Mapping[str, Sharding], calls: list[LayerCall]
) -> Mismatch | None:
    """`model` is one rank's, and `shardings` has what its layers declared, by name."""
    call_index = 0

    def answer(name: str, layer: Layer | None, inputs: list[Tensor]) -> Any:
        nonlocal call_index
        call, sharding = calls[call_index], shardings.get(name, Sharding())
        if name != call.name:
            raise _WrongInput
        for index, (given, whole) in enumerate(zip(inputs, call.inputs, strict=True)):
            shard = sharding.inputs.get(index)
            if not _same(given, shard.take(whole, -1) if shard else whole):
                raise _WrongInput
        call_index += 1
        output = sharding.output
        return tree_map_only(
            Tensor, lambda x: (output.take(x, -1) if output else x).clone(), call.result
        )

    try:
        _run(model, answer)
    except _WrongInput:
        return Mismatch(call_index, f"{calls[call_index].name} would get wrong features")
    except Exception as error:  # A plugin's forward may fail in any way.
        cause = f"{type(error).__name__}: {error}"
        return Mismatch(
            call_index, f"a rank's step fails before {calls[call_index].name} ({cause})"
        )
    return None


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.allclose(b, rtol=1e-4, atol=1e-6, equal_nan=True)


@torch.inference_mode()
def _run(model: CausalLM, answer: Callable[[str, Layer | None, list[Tensor]], Any]) -> None:
    def forward(name: str, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in tree_leaves([args, kwargs]) if isinstance(each, Tensor)]
        return answer(name, layer, tensors)

    generator = torch.Generator().manual_seed(1)
    for tensor in model.float().state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(generator=generator)
    for name, layer in model.named_modules():
        if isinstance(layer, Layer):
            vars(layer)["forward"] = partial(forward, name, layer)
    ids = torch.arange(_TOKENS, dtype=torch.int32)
    hidden = model(Batch(token_ids=torch.zeros_like(ids), positions=ids, plans={}))
    answer(_RESULT, None, [hidden, model.logits(hidden)])
