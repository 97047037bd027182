"""Learns whether a model's requests can share a step, by running a few tokens on stand-ins."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface

from vllm_models.fallback.bridge import (
    ATTENTION,
    IMPLEMENTATION,
    Halves,
    attention_function,
    call,
    intercept,
    mixing,
)
from vllm_models.fallback.mixers import (
    OWN_ATTENTION,
    RECURRENT,
    AnyAttention,
    AnySharedAttention,
    Mask,
    UnsuitableError,
    in_turn,
)
from vllm_models.fallback.stand_ins import Trial, agree, fold

_WITH_MASKS = "vllm_masks"
_TOKENS = 12  # With one more, a count that a model is unlikely to have of anything else.
_CHUNK = 16  # A scan pads its input to a whole chunk.
_INDEXING = "index", "gather", "scatter"  # The starts of ops' names.

AttentionInterface.register(_WITH_MASKS, attention_function)
AttentionMaskInterface.register(_WITH_MASKS, Mask.of)


class Mixer(NamedTuple):
    layer: Any
    owner: nn.Module  # The module that calls it.


def probe(halves: Halves, trial: Trial) -> tuple[list[Mixer], bool]:
    """A layer for each call in which tokens meet, in order, and whether steps can be captured.

    The last calls that `trial` notes have positions from both ends of the context.
    """
    originals = intercept(halves.model, RECURRENT)
    mixers: list[Mixer] = []
    inputs: list[tuple[Any, ...]] = []

    def note(name: str, *args: Any, **options: Any) -> Any:
        kind = AnyAttention if name == ATTENTION else RECURRENT[name]
        layer: Any = kind(*args, **options)
        mixers.append(Mixer(layer, args[0] if name == ATTENTION else trial.running[-1]))
        inputs.append(args)
        return layer.adapt(partial(_each_alone, layer), *args, **options)

    def mix_by(run: Callable[..., Tensor]) -> Callable[..., Any]:
        return in_turn((mixer.layer for mixer in mixers), run)

    def own(name: str, *args: Any, **options: Any) -> Any:
        smaller = {"chunk_size": _CHUNK} if "chunk_size" in options else {}
        return originals[name](*args, **options | smaller)

    ids, positions = torch.arange(3, 3 + _TOKENS), torch.arange(_TOKENS)
    halves.attend_by(_WITH_MASKS)
    whole = call(halves.model, ids, positions, note).logits[0]
    if not mixers:
        raise UnsuitableError(OWN_ATTENTION)

    halves.attend_by("eager")  # Left to itself, it numbers the positions, masks and attends.
    with mixing(own):
        expected = halves.model(input_ids=ids[None], use_cache=False).logits[0]
    halves.attend_by(IMPLEMENTATION)
    found = halves.logits(halves.hidden(ids, positions, mix_by(_reference)))
    lone = halves.logits(halves.hidden(ids[:1], positions[:1], mix_by(_each_alone)))

    # The same tokens, backwards, and after one from the far end of another request.
    last = getattr(halves.decoder.config, "max_position_embeddings", 2048) - 1
    others = torch.cat([ids[:1], ids.flip(0)]), torch.cat([torch.tensor([last]), positions.flip(0)])
    with _Watcher(_TOKENS + 1) as watcher:
        hidden = halves.hidden(*others, mix_by(_each_alone))
    again = torch.cat([lone, halves.logits(hidden)[1:].flip(0)])
    if watcher.depends_on_index(hidden) or not agree(torch.cat([whole[:1], whole]), again):
        raise UnsuitableError("a token depends on others, or on its index, outside attention")
    if not agree(expected, found):
        raise UnsuitableError(
            "its own forward pass gives other logits than positions from 0 and our layers do"
        )
    _check_sinks(mixers)
    return _with_shared_caches(mixers, inputs), not watcher.needs_host


def _reference(layer: Any, *inputs: Tensor, **weights: Any) -> Tensor:
    return layer.reference(*inputs, **weights)


def _each_alone(layer: Any, *inputs: Tensor, **_: Any) -> Tensor:
    """Stands in for a layer. All of a token's own inputs count, and no other token's."""
    return fold(torch.cat(inputs, dim=1), layer.outline(*inputs).shape[1])


def _check_sinks(mixers: list[Mixer]) -> None:
    owners = [owner for layer, owner in mixers if getattr(layer, "sinks", False)]
    if len(owners) != len(set(owners)):
        raise UnsuitableError("it attends several times with the same sinks")


def _with_shared_caches(mixers: list[Mixer], inputs: list[tuple[Any, ...]]) -> list[Mixer]:
    """A layer that is given an earlier one's keys and values reads that one's cache."""
    sources: dict[tuple[int, int], AnyAttention] = {}
    shared = []
    for (layer, owner), args in zip(mixers, inputs, strict=True):
        if isinstance(layer, AnyAttention):
            source = sources.setdefault((id(args[2]), id(args[3])), layer)
            if source is not layer and layer.can_share(source):
                layer = AnySharedAttention(source)
        shared.append(Mixer(layer, owner))
    return shared


class _Watcher(TorchDispatchMode):
    """Notices ops that wait for the device or bring it values, and follows any count of the tokens.

    A token's index in a step means nothing. A model may use it only far into a sequence, where
    comparing the results of a few tokens would show nothing.
    """

    needs_host = False

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self._from_index: dict[int, Tensor] = {}  # By address. Kept, so that none is used again.

    def depends_on_index(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.untyped_storage().data_ptr() in self._from_index

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.index.Tensor:
            self.needs_host |= any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
            self.needs_host |= bool(waits) or op is torch.ops.aten.lift_fresh.default
        result, name = op(*args, **kwargs or {}), op.__name__
        inputs = [x for x in tree_leaves([args, kwargs]) if self.depends_on_index(x)]
        if name.startswith(_INDEXING):  # To pick each token's own row is harmless.
            inputs = [x for x in inputs if x is args[0] or x.is_floating_point()]
        if inputs or (name.startswith("arange") and len(result) == self._tokens):
            for x in tree_leaves(result):
                if isinstance(x, Tensor) and x.numel():
                    self._from_index[x.untyped_storage().data_ptr()] = x
        return result
