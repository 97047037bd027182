"""Ops that carry a state from one step to the next. A state is [slots, ...]."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.cache.spec import NULL_BLOCK
from vllm.ops.base import Op
from vllm.ops.dense import ACTIVATIONS
from vllm.platform import StepShape

_SCAN_TOKENS = 32  # Bounds the reference's memory.


class StateLayout(NamedTuple):
    """Where each request's state comes from and goes.

    A span is int32 (token, count, slot, source, snapshot, mark). The request brings `count` tokens
    from the batch's `token` on. It starts from the state in `source`, or from zeros if that is the
    null block, and leaves its last state in `slot`. Unless `snapshot` is the null block, it gets
    the state after the first `mark` tokens, which may be none.

    An op that can be captured reads only the shape and the tensors.
    """

    shape: StepShape
    spans: np.ndarray
    device_spans: Tensor  # Flat, and of a length that depends only on the shape.
    device_count: Tensor  # [1]: how many of them are real.

    def pieces(self, state: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Runs of tokens, in order, each with the state before it and the place for that after."""
        for token, count, slot, source, snapshot, mark in self.spans.tolist():
            before = torch.zeros_like(state[slot]) if source == NULL_BLOCK else state[source]
            if snapshot != NULL_BLOCK:
                yield slice(token, token + mark), before, state[snapshot]
                before = state[snapshot]
            yield slice(token + mark, token + count), before, state[slot]


@dataclass(eq=False)
class ConvolutionOp(Op):
    """A causal convolution of each channel over its last `width` tokens, then an activation.

    `x` is [tokens, channels], with any stride between tokens. `weight` is [width, channels] and a
    slot's state [width - 1, channels], both with the oldest token first.
    """

    capturable: ClassVar[bool] = False

    channels: int
    width: int
    activation: str | None  # A key of ACTIVATIONS.
    dtype: torch.dtype

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, layout: StateLayout
    ) -> Tensor:
        out = x.new_zeros(x.shape, dtype=torch.float32)
        for tokens, before, after in layout.pieces(state):
            count, inputs = tokens.stop - tokens.start, torch.cat([before, x[tokens]])
            for age, taps in enumerate(weight.float()):
                out[tokens].addcmul_(inputs[age : age + count], taps)
            after.copy_(inputs[count:])
        if bias is not None:
            out += bias
        return (ACTIVATIONS[self.activation](out) if self.activation else out).to(x.dtype)


class ScanWeights(NamedTuple):
    """All float32."""

    A: Tensor  # [channels, size], negative
    D: Tensor  # [channels]
    dt_bias: Tensor  # [channels]


@dataclass(eq=False)
class ScanOp(Op):
    """Mamba's selective scan (Gu and Dao, 2023). For each token, with h a slot's state:

        delta = softplus(dt + dt_bias)
        h = exp(delta * A) * h + delta * x * B
        out = (h @ C + D * x) * silu(gate)

    `x`, `dt` and `gate` are [tokens, channels], and `B` and `C` [tokens, size], each
    with any stride between tokens. h is float32 [channels, size].
    """

    capturable: ClassVar[bool] = False

    channels: int
    size: int
    dtype: torch.dtype

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        gate: Tensor,
        weights: ScanWeights,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        deltas, out = F.softplus(dt + weights.dt_bias), x * weights.D
        for tokens, current, after in layout.pieces(state):
            for first in range(tokens.start, tokens.stop, _SCAN_TOKENS):
                run = slice(first, min(first + _SCAN_TOKENS, tokens.stop))
                decays = (deltas[run, :, None] * weights.A).exp_()
                states = (deltas[run] * x[run])[:, :, None] * B[run, None]
                for decay, following in zip(decays, states, strict=True):
                    current = following.addcmul_(decay, current)
                out[run] += (states @ C[run, :, None].float())[..., 0]
            after.copy_(current)
        return (out * F.silu(gate.float())).to(x.dtype)
