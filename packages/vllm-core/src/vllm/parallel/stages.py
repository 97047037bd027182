"""Pipeline parallelism: each stage keeps a run of the model's blocks."""

import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vllm.layers.attention import SharedAttention
from vllm.layers.base import Layer
from vllm.layers.embedding import LMHead
from vllm.layers.linear import Linear
from vllm.layers.model import CausalLM
from vllm.layers.multimodal import MultiModalLM
from vllm.parallel.outline import TOKENS, Outline, TracedCall, Value, tensors_in
from vllm.sharding.split import partition


def pipeline_refusal(outline: Outline) -> str | None:
    """Why the model can't be cut between its blocks, if it can't."""
    passes = outline.block_calls
    if not outline.blocks or [call.what for call in passes] != list(outline.blocks):
        return "it doesn't call the blocks of one nn.ModuleList in turn"
    if any(isinstance(call.what, SharedAttention) for call in outline.calls):
        return "some of its layers read the cache of others"
    if any(_token_shape(value) is None for call in passes for value in call.outputs):
        return "its blocks' results don't have the tokens along their first axis"
    for call in outline.calls + passes:
        if not (before := call.blocks_before):
            continue
        for value in call.inputs:
            maker = None if value.everywhere else value.maker
            if maker and maker.blocks_before < before and value not in passes[before - 1].outputs:
                return "a block reads more than what the one before it returns"
        if not call.in_block and before < len(passes):
            return "it computes between its blocks"
    return None


def _token_shape(value: Value) -> Any:
    """Of one token's part. Axes of size one, such as a batch of one, may come before the tokens."""
    shape = tuple(dropwhile(lambda size: size == 1, value.tensor.shape))
    return shape[1:] if shape[:1] == (TOKENS,) else None


class _Absent(nn.Module):
    """Stands in for another stage's module, whose result nothing here reads."""

    def __init__(self, call: TracedCall | None) -> None:
        super().__init__()
        self._call = call
        if call and not isinstance(call.what, Layer):  # A model's loop may read a block's settings.
            settings = vars(call.what).items()
            vars(self).update({k: x for k, x in settings if k[0] != "_" and not callable(x)})

    def forward(self, *args: Any, **options: Any) -> Any:
        assert self._call is not None
        first = next(tensors_in([args, options]))
        leading = first.shape[: first.ndim - len(_token_shape(self._call.inputs[0]))]
        results = iter(self.results(self._call.outputs, leading.numel()))
        return tree_map_only(
            Tensor, lambda _: next(results).unflatten(0, leading), self._call.result
        )

    def results(self, values: list[Value], tokens: int) -> list[Tensor]:
        return [each.tensor.new_empty(tokens, *_token_shape(each)) for each in values]


class _Entrance(_Absent):
    """Stands in for the block before this stage's first."""

    def __init__(self, call: TracedCall, tokens: int) -> None:
        super().__init__(call)
        self.inbox = [tensor.zero_() for tensor in super().results(call.outputs, tokens)]

    def results(self, values: list[Value], tokens: int) -> list[Tensor]:
        return [tensor[:tokens].clone() for tensor in self.inbox]  # A block may overwrite them.


class _Exit(_Absent):
    """Stands in for the block after this stage's last, and keeps what that one returned."""

    def __init__(self, last: TracedCall, call: TracedCall, tokens: int) -> None:
        super().__init__(call)
        self.outbox = self.results(last.outputs, tokens)
        indices = {id(value.tensor): index for index, value in enumerate(call.inputs)}
        self._rooms = [
            (room, indices[id(value.tensor)])
            for room, value in zip(self.outbox, last.outputs, strict=True)
            if id(value.tensor) in indices  # Nothing reads any other.
        ]

    def forward(self, *args: Any, **options: Any) -> Any:
        given = list(tensors_in([args, options]))
        for room, index in self._rooms:
            rows = given[index].reshape(-1, *room.shape[1:])
            room[: len(rows)].copy_(rows)
        return super().forward(*args, **options)


class Stage:
    """Cuts an unbound model down to one stage's part, and passes on what flows between blocks.

    A step reads and writes that at fixed addresses, so it can be captured. `before` and `after`
    are process groups of two, with the earlier stage first.
    """

    def __init__(self, index: int, count: int, before: Any, after: Any) -> None:
        self.index, self.count, self._before, self._after = index, count, before, after
        self._inbox: list[Tensor] = []
        self._outbox: list[Tensor] = []
        self._sending: list[tuple[Any, Tensor]] = []

    def cut(self, model: CausalLM, outline: Outline, max_tokens: int) -> None:
        assert outline.blocks is not None
        passes = outline.block_calls
        own = partition(len(passes), self.index, self.count)
        absent: dict[nn.Module, nn.Module] = {
            block: _Absent(call)
            for index, (block, call) in enumerate(zip(outline.blocks, passes, strict=True))
            if index not in own
        }
        if own.start:
            entrance = _Entrance(passes[own.start - 1], max_tokens)
            absent[outline.blocks[own.start - 1]], self._inbox = entrance, entrance.inbox
        if own.stop < len(passes):
            exit_ = _Exit(passes[own.stop - 1], passes[own.stop], max_tokens)
            absent[outline.blocks[own.stop]], self._outbox = exit_, exit_.outbox
        _replace(model, absent | self._absent_ends(model, outline))
        if isinstance(model, MultiModalLM):
            model.encodes = not self.index

    def receive(self, tokens: int, others: Sequence[Tensor] = ()) -> None:
        """`others` are filled with what the stage before gave to `send`."""
        if self.index:
            for tensor in *(each[:tokens] for each in self._inbox), *others:
                _from_first(tensor, self._before).wait()

    def send(self, tokens: int, others: Sequence[Tensor] = ()) -> None:
        """Returns at once, unless the next stage has yet to take the step before."""
        if self.index == self.count - 1:
            return
        for work, _ in self._sending:
            work.wait()
        copies = [tensor.clone() for tensor in (*(x[:tokens] for x in self._outbox), *others)]
        self._sending = [(_from_first(copy, self._after), copy) for copy in copies]

    def _absent_ends(self, model: CausalLM, outline: Outline) -> dict[nn.Module, nn.Module]:
        """The last stage has what follows the blocks, and the first has all else outside them."""
        assert outline.blocks is not None
        is_first, is_last = self.index == 0, self.index == self.count - 1
        calls = {x.what: x for x in outline.calls if isinstance(x.what, Layer) and not x.in_block}
        later = {x.what for x in outline.calls if not x.in_block and x.blocks_before}
        tied = {layer.tied_to for layer in later if isinstance(layer, LMHead)}
        earlier = {x.what for x in outline.calls if not x.in_block and not x.blocks_before}
        absent: dict[nn.Module, nn.Module] = {}

        def visit(module: nn.Module) -> None:
            if module is outline.blocks:
                return
            if module in calls:
                if not ((is_first and module in earlier) or (is_last and module in later | tied)):
                    absent[module] = _Absent(calls[module])
            elif any(x in calls or x is outline.blocks for x in module.modules()):
                for child in module.children():
                    visit(child)
            elif not is_first and any(isinstance(x, Layer) for x in module.modules()):
                absent[module] = _Absent(None)  # No step calls it: an image encoder, say.

        visit(model)
        return absent


def _from_first(tensor: Tensor, pair: Any) -> Any:
    """A broadcast, as not every backend can send a device's tensor from point to point."""
    return dist.broadcast(tensor, group=pair, group_src=0, async_op=True)


def _replace(model: CausalLM, absent: dict[nn.Module, nn.Module]) -> None:
    """And have their tensors in the checkpoint passed over."""
    names: list[str] = []
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in absent:
            model.set_submodule(name, absent[module])
            names += module.sources(name) if isinstance(module, Linear) else [name]
    model.ignored = (*model.ignored, rf"^({'|'.join(map(re.escape, names))})\.")
