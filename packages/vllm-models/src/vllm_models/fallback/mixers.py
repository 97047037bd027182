"""This engine's layers, in the places of the functions in which a model's tokens meet.

Each is made from the arguments of one call. Its `adapt` turns such arguments into those of `run`,
which are [tokens, features] and then weights, and `run`'s result into the function's.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.api import (
    Attention,
    Batch,
    BuildContext,
    Convolution,
    ConvolutionOp,
    DeltaScanOp,
    KDAOp,
    Recurrent,
    ScanOp,
    ScanWeights,
    SharedAttention,
    SSDOp,
    SSDWeights,
    StateLayout,
    StateSpec,
    StepShape,
)

Run = Callable[..., Tensor]

OWN_ATTENTION = "it doesn't use Transformers' attention interface"
_HARMLESS = {"position_ids", "cache_position", "s_aux"}  # Among the tensors that attention gets.


def in_turn(layers: Iterable[Any], run: Run) -> Callable[..., Any]:
    """Answers each of a model's calls with the next layer, which is `run`'s first argument."""
    remaining = iter(layers)

    def mix(name: str, *args: Any, **options: Any) -> Any:
        layer = next(remaining)
        return layer.adapt(partial(run, layer), *args, **options)

    return mix


class UnsuitableError(Exception):
    pass


@dataclass
class Mask:
    """Only attention may have it. A model that takes it for a tensor computes its own."""

    window: int | None
    chunked: bool
    known: bool  # Whether the two fields before describe it.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(OWN_ATTENTION)

    def __iter__(self) -> NoReturn:
        raise UnsuitableError(OWN_ATTENTION)

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise UnsuitableError(OWN_ATTENTION)

    def __getitem__(self, index: Any) -> "Mask":
        """A model may keep the rows of the tokens whose logits are wanted, which here is all."""
        return self

    @classmethod
    def of(cls, mask_function: Callable[..., Tensor], local_size: int = 0, **_: Any) -> "Mask":
        """By what two distant queries see: one at the start of a chunk, and one at its end."""
        reach, zero = local_size or 2**17, torch.tensor(0)
        queries, keys = torch.tensor([[2 * reach], [3 * reach - 1]]), torch.arange(3 * reach + 1)
        seen = mask_function(zero, zero, queries, keys)
        for chunked in False, True:
            if seen.equal(_visible(queries, keys, local_size, chunked)):
                return cls(local_size or None, chunked, True)
        return cls(None, False, False)


def _visible(queries: Tensor, keys: Tensor, window: int | None, chunked: bool) -> Tensor:
    if not window:
        return keys <= queries
    first = queries - queries % window if chunked else queries + 1 - window
    return (first <= keys) & (keys <= queries)


class AnyAttention(Attention):
    dtype: torch.dtype | None = None  # Until `bind`.

    def __init__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> None:
        mask = attention_mask  # Some models pass it by that name.
        tensors = {name for name, x in options.items() if isinstance(x, Tensor)} - _HARMLESS
        sinks = options.get("s_aux")
        if sinks is not None and sinks is not getattr(module, "sinks", None):
            tensors.add("s_aux")
        if tensors or not isinstance(mask, Mask):
            taken = ", ".join(sorted(tensors)) or "a mask of its own"
            raise UnsuitableError(f"its attention takes {taken}")
        if not mask.known:
            raise UnsuitableError("its attention isn't causal, in a window or in chunks")
        if value.shape[3] > key.shape[3]:
            raise UnsuitableError("its values are wider than its keys")
        super().__init__(
            num_heads=query.shape[1],
            num_kv_heads=key.shape[1],
            head_dim=key.shape[3],
            scale=options.get("scaling"),
            window=mask.window,
            chunked=mask.chunked,
            soft_cap=options.get("softcap"),
            sinks=sinks is not None,
        )

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        self.dtype = context.dtype

    def adapt(
        self, run: Run, module: Any, query: Tensor, *others: Any, s_aux: Any = None, **_: Any
    ) -> Tensor:
        if not others:  # A fused block gives its projection's result, and takes ours as it is.
            return run(query)
        key, value = others[:2]
        if (width := value.shape[3]) < self.head_dim:
            value = F.pad(value, (0, self.head_dim - width))
        heads = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1)
        sinks = {} if s_aux is None else {"weights": (s_aux,)}  # Only the probe has them.
        out = run(heads.flatten(1).to(self.dtype or query.dtype), **sinks)
        return out.unflatten(1, (self.num_heads, -1))[None, ..., :width].to(value.dtype)

    def reference(self, qkv: Tensor, weights: Sequence[Tensor] = ()) -> Tensor:
        """What it will compute for one whole sequence."""
        counts, group = [self.num_heads, *[self.num_kv_heads] * 2], self.num_kv_heads
        query, key, value = qkv.unflatten(1, (-1, self.head_dim)).transpose(0, 1).split(counts)
        scores = query.unflatten(0, (group, -1)) @ key[:, None].mT * self.scale
        if self.soft_cap:
            scores = (scores / self.soft_cap).tanh() * self.soft_cap
        positions = torch.arange(len(qkv))
        seen = _visible(positions[:, None], positions, self.window, self.chunked)
        total = scores.masked_fill_(~seen, -torch.inf).logsumexp(-1, keepdim=True)
        for sinks in weights:
            total = total.logaddexp(sinks.view(group, -1, 1, 1))
        return ((scores - total).exp() @ value[:, None]).flatten(0, 1).transpose(0, 1).flatten(1)

    def can_share(self, other: "AnyAttention") -> bool:
        """Whether it could read that layer's cache, if their keys and values are the same."""
        options = "num_heads", "scale", "window", "chunked", "soft_cap"
        same = all(getattr(self, name) == getattr(other, name) for name in options)
        return same and not (self.sinks or other.sinks)


class AnySharedAttention(SharedAttention):
    def adapt(
        self, run: Run, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        source: Any = self._others[0]
        out = run(query[0].transpose(0, 1).flatten(1).contiguous().to(source.dtype or query.dtype))
        return out.unflatten(1, (-1, query.shape[3]))[None, ..., : value.shape[3]].to(value.dtype)


class AnyRecurrent(Recurrent):
    """An op with a state, whose weights stay with the model's own modules."""

    capturable = True  # If its op is.
    state_dtype: torch.dtype | None = torch.float32  # None is the model's.
    wide_inputs = 0  # How many of the last inputs stay in float32.

    def __init__(self, op: Any, state_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.op, self._state_shape, self._outputs = op, state_shape, outputs

    def outline(self, x: Tensor, *others: Any) -> Tensor:
        return x.new_empty(len(x), self._outputs)

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(replace(self.op, dtype=context.dtype))
        self.spec = StateSpec(self._state_shape, self.state_dtype or context.dtype)

    def forward(self, *inputs: Tensor, batch: Batch, weights: Sequence[Any] = ()) -> Tensor:
        narrow = len(inputs) - self.wide_inputs
        types = [self.op.dtype] * narrow + [torch.float32] * self.wide_inputs
        rows = (x.to(dtype) for x, dtype in zip(inputs, types, strict=True))
        dense = (x if x.stride(1) == 1 and len(x) > 1 else _packed(x) for x in rows)
        return self.op(*dense, *weights, self.state, batch.states)

    def reference(self, *inputs: Tensor, weights: Sequence[Any] = ()) -> Tensor:
        """Before `bind`: what it will compute for one whole sequence."""
        spans = np.array([[0, len(inputs[0]), 1, 0, 0, 0]], np.int32)
        staged = torch.from_numpy(spans[0]), torch.ones(1, dtype=torch.int32)
        layout = StateLayout(StepShape(len(inputs[0]), False), spans, *staged)
        return self.op(*inputs, *weights, torch.empty(2, *self._state_shape), layout)


def _packed(x: Tensor) -> Tensor:
    """With usual strides, also for one token, so that no kernel is compiled for others."""
    return x.reshape(-1).contiguous().view(x.shape)


class AnyConvolution(AnyRecurrent):
    state_dtype = None

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **_: Any
    ) -> None:
        channels, width = weight.shape
        named = Convolution(channels, width, activation=activation).activation
        op = ConvolutionOp(channels, width, named, torch.float32)
        super().__init__(op, (width - 1, channels), channels)

    def adapt(
        self, run: Run, x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any
    ) -> Tensor:
        dtype = self.op.dtype
        weights = weight.T.to(dtype).contiguous(), None if bias is None else bias.to(dtype)
        return run(x[0].T, weights=weights).T[None].to(x.dtype)


class AnyScan(AnyRecurrent):
    def __init__(self, x: Tensor, dt: Tensor, A: Tensor, *_: Any, **__: Any) -> None:
        channels, size = A.shape
        super().__init__(ScanOp(channels, size, torch.float32), (channels, size), channels)

    def adapt(
        self,
        run: Run,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor,
        z: Tensor,
        delta_bias: Tensor,
        **_: Any,
    ) -> Tensor:
        weights = ScanWeights(*(each.float().contiguous() for each in (A, D, delta_bias)))
        return run(*(each[0].T for each in (x, dt, B, C, z)), weights=(weights,)).T[None]


class AnySSD(AnyRecurrent):
    def __init__(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        *_: Any,
        dt_limit: Sequence[float] = (0, math.inf),
        **__: Any,
    ) -> None:
        (heads, head_dim), (groups, size) = x.shape[2:], B.shape[2:]
        limit = float(dt_limit[0]), float(dt_limit[1])
        op = SSDOp(heads, head_dim, groups, size, limit, torch.float32)
        super().__init__(op, (heads, head_dim, size), heads * head_dim)

    def adapt(
        self,
        run: Run,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        *,
        D: Tensor,
        dt_bias: Tensor,
        **_: Any,
    ) -> Tensor:
        weights = SSDWeights(*(each.float().contiguous() for each in (A, D, dt_bias)))
        out = run(*(each[0].flatten(1) for each in (x, dt, B, C)), weights=(weights,))
        return out.view(x.shape)


class AnyDeltaRule(AnyRecurrent):
    wide_inputs = 1

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> None:
        (key_heads, key_dim), (heads, value_dim) = key.shape[2:], value.shape[2:]
        op = DeltaScanOp(key_heads, heads, key_dim, value_dim, torch.float32)
        super().__init__(op, (heads, value_dim, key_dim), heads * value_dim)

    def adapt(
        self, run: Run, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        qkv = torch.cat([each[0].flatten(1) for each in (query, key, value)], dim=1)
        return run(qkv, torch.cat([beta[0], g[0]], dim=1)).view(value.shape).to(value.dtype), None


class AnyKDA(AnyRecurrent):
    """The op applies a softplus and a sigmoid, so the model's own are undone for it."""

    wide_inputs = 2

    def __init__(self, query: Tensor, *_: Any, **__: Any) -> None:
        heads, dim = query.shape[2:]
        super().__init__(KDAOp(heads, dim, None, torch.float32), (heads, dim, dim), heads * dim)

    def adapt(
        self, run: Run, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        qkv = torch.cat([each[0].flatten(1) for each in (query, key, value)], dim=1)
        logs = g[0].flatten(1).float()
        a = (-logs.expm1()).log() - logs
        weights = logs.new_full((self.op.heads,), -1), logs.new_zeros(logs.shape[1])
        out = run(qkv, a, beta[0].float().logit(), weights=weights)
        return out.view(value.shape).to(value.dtype), None


# By the name that the function has in each model's source file.
RECURRENT: dict[str, type[AnyRecurrent]] = {
    "causal_conv1d_fn": AnyConvolution,
    "mamba_selective_scan": AnyScan,
    "mamba2_chunk_scan": AnySSD,
    "torch_chunk_gated_delta_rule": AnyDeltaRule,
    "chunk_kimi_delta_attention": AnyKDA,
}
