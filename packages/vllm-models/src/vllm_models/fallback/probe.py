"""Learns what a model asks of attention, by running a few tokens on stand-in weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface

from vllm.api import Attention
from vllm_models.fallback.bridge import IMPLEMENTATION, Halves, attention_function, call
from vllm_models.fallback.parts import stand_in, unreplaced

WITH_MASKS = "vllm_masks"
_OWN_ATTENTION = "it doesn't use Transformers' attention interface"
_HEAD_ROWS = 64
_HARMLESS = {"position_ids", "cache_position"}  # Among the tensors that attention is given.


class UnsuitableError(Exception):
    pass


@dataclass
class Mask:
    """Only attention may have it. A model that takes it for a tensor computes its own."""

    window: int | None
    causal: bool

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_OWN_ATTENTION)

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise UnsuitableError(_OWN_ATTENTION)


def _describe_mask(mask_function: Callable[..., Tensor], local_size: int = 0, **_: Any) -> Mask:
    reach = local_size or 2**20
    query, zero = torch.tensor(2 * reach), torch.tensor(0)
    seen = [
        bool(mask_function(zero, zero, query, query - back)) for back in (-1, 0, reach - 1, reach)
    ]
    return Mask(local_size or None, causal=seen == [False, True, True, not local_size])


AttentionInterface.register(WITH_MASKS, attention_function)
AttentionMaskInterface.register(WITH_MASKS, _describe_mask)


def probe(halves: Halves) -> tuple[list[Attention], bool]:
    """A layer for each call of attention, in order, and whether steps can be captured."""
    model, layers = halves.model, []

    def note(*args: Any, **options: Any) -> Tensor:
        layers.append(_layer_for(*args, **options))
        return _each_alone(*args)

    ids, positions = torch.arange(3, 8), torch.arange(5)
    last = getattr(halves.decoder.config, "max_position_embeddings", 2048) - 1
    # The same tokens, backwards, and after one from the far end of another request.
    others = torch.cat([ids[:1], ids.flip(0)]), torch.cat([torch.tensor([last]), positions.flip(0)])
    with _stand_ins(model), torch.no_grad():
        halves.attend_by(WITH_MASKS)
        whole = call(model, ids, positions, note).logits[0]
        if not layers:
            raise UnsuitableError(_OWN_ATTENTION)
        halves.attend_by(IMPLEMENTATION)
        with _HostSyncDetector() as watch:
            hidden = halves.hidden(*others, _each_alone)
        if not _agree(whole, halves.logits(hidden)[1:].flip(0)):
            raise UnsuitableError("a token depends on others, or on its index, outside attention")
        _check_against_own_forward(halves, layers, ids)
    return layers, not watch.needs_host


def _check_against_own_forward(halves: Halves, layers: list[Attention], ids: Tensor) -> None:
    """Left to itself, the model numbers the positions, builds the masks and attends."""
    model, remaining = halves.model, iter(layers)

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        return _attend_as(next(remaining), query, key, value)

    ours = halves.logits(halves.hidden(ids, torch.arange(len(ids)), attend))
    halves.attend_by("eager")
    own = model(input_ids=ids[None], use_cache=False).logits[0]
    halves.attend_by(IMPLEMENTATION)
    if not _agree(own, ours):
        raise UnsuitableError(
            "its own forward pass gives other logits than positions from 0 and plain attention do"
        )


def _agree(expected: Tensor, found: Tensor) -> bool:
    return bool((expected - found).abs().max() <= 1e-3 * expected.abs().max())


def _attend_as(layer: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """What `layer` will compute for one whole sequence."""
    group = layer.num_heads // layer.num_kv_heads
    scores = query @ key.repeat_interleave(group, 1).mT * layer.scale
    if layer.soft_cap:
        scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
    positions = torch.arange(query.shape[2])
    back = positions[:, None] - positions
    unseen = (back < 0) | (back >= (layer.window or len(positions)))
    weights = scores.masked_fill(unseen, -torch.inf).softmax(-1)
    return (weights @ value.repeat_interleave(group, 1)).transpose(1, 2).contiguous()


def _layer_for(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Attention:
    tensors = {name for name, each in options.items() if isinstance(each, Tensor)} - _HARMLESS
    if tensors or not isinstance(attention_mask, Mask):
        raise UnsuitableError(f"its attention takes {', '.join(tensors) or 'a mask of its own'}")
    if not attention_mask.causal:
        raise UnsuitableError("its attention is neither causal nor a sliding window")
    if value.shape[3] > key.shape[3]:
        raise UnsuitableError("its values are wider than its keys")
    return Attention(
        num_heads=query.shape[1],
        num_kv_heads=key.shape[1],
        head_dim=key.shape[3],
        scale=options.get("scaling"),
        window=attention_mask.window,
        soft_cap=options.get("softcap"),
    )


def _each_alone(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> Tensor:
    """Stands in for attention. All of a token's own inputs count, and no other token's."""
    width = value.shape[3]
    folded = query + key[:, :1].flip(3)
    mixed = folded[..., :width] + folded[..., -width:] + value[:, :1]
    return mixed.sin().transpose(1, 2).contiguous()


@contextmanager
def _stand_ins(model: Any) -> Iterator[None]:
    originals = list(unreplaced(model))
    for _, module, name, meta in originals:
        values = stand_in(meta)
        is_head = module is model.get_output_embeddings()  # Its matmul would copy all of it.
        setattr(module, name, nn.Parameter(values[:_HEAD_ROWS] if is_head else values))
    yield
    for _, module, name, meta in originals:
        setattr(module, name, meta)


class _HostSyncDetector(TorchDispatchMode):
    """Notices ops that wait for the device, or that bring it values from the host."""

    needs_host = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.index.Tensor:
            self.needs_host |= any(
                each is not None and each.dtype == torch.bool for each in args[1]
            )
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
            self.needs_host |= bool(waits) or op is torch.ops.aten.lift_fresh.default
        return op(*args, **kwargs or {})
