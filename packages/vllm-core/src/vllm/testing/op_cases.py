"""Specs and arguments on which to try each op. Sizes are small, and few of them fit a tile."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm.ops import delta, dense, experts, gates, lora, sampling, ssd, state
from vllm.ops.base import Op
from vllm.ops.encoder import CrossAttentionOp, EncoderAttentionOp
from vllm.ops.multiply import MultiplyOp
from vllm.ops.qk_norm import WideQKNormOp
from vllm.ops.quantized import QuantizedLinearOp
from vllm.ops.scheme import QuantScheme
from vllm.ops.vision import GridRopeOp
from vllm.platform import StepShape
from vllm.testing.tensors import TOLERANCE


class Prepared:
    """Among a case's arguments, it stands for what the op's `prepare` makes of `tensors`."""

    def __init__(self, *tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors


class OpCase(NamedTuple):
    op: Op
    arguments: tuple[Any, ...]  # On the CPU.
    changes: tuple[int, ...] = ()  # The places of those that the op writes to.
    limit: float | None = None  # On each row's relative error. By default, rounding for its type.
    canonical: Callable[[list[Tensor]], list[Tensor]] = list  # Removes what a kernel may choose.


Cases = Iterator[OpCase]
CASES: dict[type[Op], Callable[[torch.dtype], Cases]] = {}
_VOCAB = 1003


def _cases_of(op: type[Op]) -> Callable[[Callable[[torch.dtype], Cases]], Any]:
    return lambda make: CASES.setdefault(op, make)


def _randn(dtype: torch.dtype, *shape: int, scale: float = 1) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def _ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _weights(op: dense.LinearOp, *stack: int) -> dict[str, Tensor]:
    forms, scale = op.tensors().items(), op.in_features**-0.5
    return {kind: _randn(dtype, *stack, *shape, scale=scale) for kind, (shape, dtype) in forms}


@_cases_of(dense.PendingTokensOp)
def _pending_tokens(dtype: torch.dtype) -> Cases:
    yield OpCase(dense.PendingTokensOp(), (_ints(5, -1, 0, -3).repeat(300), _ints(70, 80, 90)))


@_cases_of(dense.GatherOp)
def _gather(dtype: torch.dtype) -> Cases:
    yield OpCase(dense.GatherOp(1500, dtype), (_randn(dtype, 9, 1500), _ints(8, 0, 3, 3)), (), 1e-9)


@_cases_of(dense.ScaleOp)
def _scale(dtype: torch.dtype) -> Cases:
    yield OpCase(dense.ScaleOp(2.7, dtype), (_randn(dtype, 7, 333),))


@_cases_of(dense.NormOp)
def _norm(dtype: torch.dtype) -> Cases:
    for size, centered, adds in (4096, False, True), (97, True, True), (960, False, False):
        x, residual = _randn(dtype, 2, 5, size) + 0.5
        x[0], residual[0] = x[0] / 512, residual[0] / 512  # Here eps counts.
        weight, bias = _randn(dtype, 2, size)
        arguments = x, residual if adds else None, weight, bias if centered else None
        yield OpCase(dense.NormOp(size, 1e-5, centered, dtype), arguments)


@_cases_of(dense.ActivationOp)
def _activation(dtype: torch.dtype) -> Cases:
    for name, gated in product(dense.ACTIVATIONS, (False, True)):
        x = _randn(dtype, 3, 4200 if gated else 33, scale=3)
        yield OpCase(dense.ActivationOp(name, gated, dtype), (x,))


@_cases_of(dense.LinearOp)
def _linear(dtype: torch.dtype) -> Cases:
    for tokens, inputs, outputs in (1, 384, 150), (1, 75, 38), (3, 384, 150), (70, 128, 64):
        op = dense.LinearOp(inputs, outputs, inputs != 384, dtype)
        yield OpCase(op, (_randn(dtype, tokens, inputs), Prepared(_weights(op))))


@_cases_of(dense.ActivatedLinearOp)
def _activated_linear(dtype: torch.dtype) -> Cases:
    for case, (name, gated) in product(_linear(dtype), [("silu", True), ("gelu", False)]):
        assert isinstance(case.op, dense.LinearOp)
        op = dense.ActivatedLinearOp(case.op, dense.ActivationOp(name, gated, dtype))
        yield case._replace(op=op)


@_cases_of(QuantizedLinearOp)
def _quantized_linear(dtype: torch.dtype) -> Cases:
    limit = 1e-3 if dtype == torch.float32 else 0.03  # A kernel may round its inputs to 8 bits.
    schemes = QuantScheme(bits=4, group=32, offsets=True), QuantScheme(), QuantScheme(element="fp8")
    fp4 = QuantScheme(element="fp4", bits=4, group=32)
    for scheme, tokens in product((*schemes, fp4), (1, 5)):
        tensors = scheme.quantize(torch.randn(72, 256) / 16) | {"bias": _randn(dtype, 72)}
        op = QuantizedLinearOp(256, 72, True, dtype, scheme)
        yield OpCase(op, (_randn(dtype, tokens, 256), Prepared(tensors)), limit=limit)


@_cases_of(sampling.PenaltyOp)
def _penalty(dtype: torch.dtype) -> Cases:
    seen = torch.randint(6, (4, _VOCAB), dtype=torch.int32)
    penalties = torch.tensor([[1.5, 0.5, 0.25], [0.8, -1, 2]])
    arguments = torch.randn(3, _VOCAB), _ints(2, 0), seen, _ints(1, 3), penalties
    if dtype == torch.float32:
        yield OpCase(sampling.PenaltyOp(_VOCAB), arguments, changes=(0,))


@_cases_of(sampling.MaskOp)
def _mask(dtype: torch.dtype) -> Cases:
    masks = torch.randint(-(2**31), 2**31, (2, -(-_VOCAB // 32)), dtype=torch.int32)
    if dtype == torch.float32:
        yield OpCase(sampling.MaskOp(_VOCAB), (torch.randn(3, _VOCAB), _ints(2, 0), masks), (0,))


@_cases_of(sampling.CutoffOp)
def _cutoff(dtype: torch.dtype) -> Cases:
    logits, temperature = _randn(dtype, 4, _VOCAB, scale=3), torch.tensor([1, 0.7, 1.3, 1])
    filters = _ints(5, 0, 0, 40), torch.tensor([1, 0.8, 1, 0.9]), torch.tensor([0, 0, 0.1, 0.01])

    def passing(results: list[Tensor]) -> list[Tensor]:
        return [logits >= results[0][:, None]]

    yield OpCase(sampling.CutoffOp(_VOCAB), (logits, temperature, *filters), canonical=passing)


@_cases_of(sampling.SampleOp)
def _sample(dtype: torch.dtype) -> Cases:
    logits, temperature = _randn(dtype, 6, _VOCAB), torch.tensor([0, 1, 0.5, 2, 0, 1])
    logits[0, 7], logits[4, 100::200] = torch.nan, 9
    keys = torch.randint(-(2**31), 2**31, (6, 2), dtype=torch.int32)
    for cutoff in None, torch.full((6,), 1.5):
        yield OpCase(sampling.SampleOp(_VOCAB), (logits, temperature, keys, cutoff))


@_cases_of(sampling.LogprobsOp)
def _logprobs(dtype: torch.dtype) -> Cases:
    tokens = torch.randint(_VOCAB, (3, 2), dtype=torch.int32)
    yield OpCase(sampling.LogprobsOp(_VOCAB), (_randn(dtype, 3, _VOCAB, scale=3), tokens))


@_cases_of(experts.RouteOp)
def _route(dtype: torch.dtype) -> Cases:
    def by_expert(results: list[Tensor]) -> list[Tensor]:
        ids, order = results[0].sort()
        return [ids, results[1].gather(1, order).where(ids >= 0, 0)]

    grouped: dict[str, Any] = {"groups": 4, "top_groups": 2, "group_leaders": 2, "scale": 1.5}
    for options in {}, {"sigmoid": True, "normalize": True, **grouped}:
        op = experts.RouteOp(96, experts.Routing(experts=12, top_k=3, **options), dtype)
        x, weight = _randn(dtype, 7, 96), _randn(dtype, 12, 96, scale=0.1)
        extras = (torch.randn(12) / 5, _ints(5)) if options else (None, None)
        yield OpCase(op, (x, weight, *extras), canonical=by_expert)


@_cases_of(experts.ExpertsOp)
def _experts(dtype: torch.dtype) -> Cases:
    up, down = dense.LinearOp(96, 80, False, dtype), dense.LinearOp(40, 96, False, dtype)
    gate_up = dense.ActivatedLinearOp(up, dense.ActivationOp("silu", True, dtype))
    weights = Prepared(_weights(up, 5), _weights(down, 5))
    for tokens in 1, 19:
        x, ids = _randn(dtype, tokens, 96), torch.rand(tokens, 5).topk(2).indices.int()
        ids[1::5, 1] = -1
        arguments = x, ids, torch.rand(tokens, 2), weights, x.flip(0) if tokens > 1 else None
        yield OpCase(
            experts.ExpertsOp(5, 2, gate_up, down, 32), arguments, (), 2 * TOLERANCE[dtype]
        )


@_cases_of(GridRopeOp)
def _grid_rope(dtype: torch.dtype) -> Cases:
    angles, coordinates = 3 * torch.randn(9, 20), torch.randint(9, (5, 3), dtype=torch.int32)
    arguments = _randn(dtype, 5, 160), torch.cat([angles.cos(), angles.sin()], 1), coordinates
    yield OpCase(GridRopeOp(3, 40, (4, 8, 8), dtype), arguments, changes=(0,))


@_cases_of(EncoderAttentionOp)
def _encoder_attention(dtype: torch.dtype) -> Cases:
    for runs, length in (1, 1), (3, 150):
        parts = _randn(dtype, 3, runs, length, 128).unbind()
        yield OpCase(EncoderAttentionOp(2, 64, 0.2, dtype), parts)
    mask = torch.arange(length) < torch.tensor([150, 3, 70])[:, None, None, None]
    yield OpCase(EncoderAttentionOp(2, 64, 0.2, dtype), (*parts, mask))


@_cases_of(CrossAttentionOp)
def _cross_attention(dtype: torch.dtype) -> Cases:
    linear, features = dense.LinearOp(128, 256, True, dtype), _randn(dtype, 4, 150, 128)
    weights, slots = Prepared(_weights(linear)), _ints(3, 1, 1, 2, 3)
    arguments = _randn(dtype, 5, 128, scale=2), weights, features, slots
    yield OpCase(CrossAttentionOp(linear, 2, 150), arguments)


def _state_layouts() -> Iterator[state.StateLayout]:
    """From zeros, in place, and from a snapshot; then a token each."""
    mixed = _ints((0, 9, 1, 0, 5, 4), (9, 1, 2, 2, 0, 0), (10, 3, 3, 4, 0, 0))
    single = _ints((0, 1, 2, 2, 0, 0), (1, 1, 1, 0, 0, 0))
    for spans in mixed, single:
        shape = StepShape(int(spans[:, 1].sum()), decode_only=spans is single)
        yield state.StateLayout(shape, spans.numpy(), spans.flatten(), _ints(len(spans)))


@_cases_of(state.ConvolutionOp)
def _convolution(dtype: torch.dtype) -> Cases:
    for layout in _state_layouts():
        x, weight, bias = (_randn(dtype, *rows, 70) for rows in ([layout.shape.tokens], [4], []))
        arguments = x, weight, bias, _randn(dtype, 6, 3, 70), layout
        yield OpCase(state.ConvolutionOp(70, 4, "silu", dtype), arguments, changes=(3,))


@_cases_of(state.ScanOp)
def _scan(dtype: torch.dtype) -> Cases:
    weights = state.ScanWeights(-torch.rand(70, 16), torch.randn(70), torch.randn(70) - 2)
    for layout in _state_layouts():
        x, dt, gate = _randn(dtype, 3, layout.shape.tokens, 70)
        B, C = _randn(dtype, 2, layout.shape.tokens, 16)
        arguments = x, dt, B, C, gate, weights, torch.randn(6, 70, 16), layout
        yield OpCase(state.ScanOp(70, 16, dtype), arguments, changes=(6,))


@_cases_of(ssd.SSDOp)
def _ssd(dtype: torch.dtype) -> Cases:
    weights = ssd.SSDWeights(-torch.rand(4), torch.randn(4), torch.randn(4) - 2)
    for layout in _state_layouts():
        inputs = _randn(dtype, layout.shape.tokens, 140).split([40, 4, 48, 48], dim=1)
        arguments = *inputs, weights, torch.randn(6, 4, 10, 24), layout
        op = ssd.SSDOp(4, 10, 2, 24, (0.02, 0.5), dtype)
        yield OpCase(op, arguments, (5,), 2 * TOLERANCE[dtype])


@_cases_of(delta.DeltaRuleOp)
def _delta_rule(dtype: torch.dtype) -> Cases:
    weights = delta.DeltaRuleWeights(-torch.rand(6), torch.randn(6), _randn(dtype, 16))
    for layout in _state_layouts():
        inputs = _randn(dtype, layout.shape.tokens, 332).split([224, 96, 12], dim=1)
        arguments = *inputs, weights, torch.randn(6, 6, 16, 32), layout
        op = delta.DeltaRuleOp(2, 6, 32, 16, 1e-6, dtype)
        yield OpCase(op, arguments, (4,), 2 * TOLERANCE[dtype])


@_cases_of(delta.DeltaScanOp)
def _delta_scan(dtype: torch.dtype) -> Cases:
    for layout in _state_layouts():
        tokens = layout.shape.tokens
        rates = torch.cat([2 * torch.rand(tokens, 6), -torch.rand(tokens, 6)], dim=1)
        arguments = _randn(dtype, tokens, 224), rates, torch.randn(6, 6, 16, 32), layout
        yield OpCase(delta.DeltaScanOp(2, 6, 32, 16, dtype), arguments, (2,), 2 * TOLERANCE[dtype])


@_cases_of(gates.GatedNormOp)
def _gated_norm(dtype: torch.dtype) -> Cases:
    for group, gains, gate_first in (32, 32, False), (12, 96, True):
        arguments = *_randn(dtype, 2, 5, 96), _randn(dtype, gains)
        yield OpCase(gates.GatedNormOp(96, group, 1e-5, gate_first, dtype), arguments)


@_cases_of(gates.SigmoidGateOp)
def _sigmoid_gate(dtype: torch.dtype) -> Cases:
    for width in 1, 83:
        arguments = _randn(dtype, 5, 83), _randn(dtype, 5, width)
        yield OpCase(gates.SigmoidGateOp(83, dtype), arguments)


@_cases_of(gates.SplitGatesOp)
def _split_gates(dtype: torch.dtype) -> Cases:
    yield OpCase(gates.SplitGatesOp(3, 10, dtype), (_randn(dtype, 5, 100),), limit=1e-9)


@_cases_of(MultiplyOp)
def _multiply(dtype: torch.dtype) -> Cases:
    for width, index in product((1, 1100), (None, _ints(2, 0, 0))):
        arguments = _randn(dtype, 3, 1100), _randn(dtype, 3, width), index
        yield OpCase(MultiplyOp(1100, dtype), arguments, changes=(0,))


@_cases_of(WideQKNormOp)
def _wide_qk_norm(dtype: torch.dtype) -> Cases:
    for means in None, torch.rand(3, WideQKNormOp.MEANS_WIDTH):
        arguments = _randn(dtype, 3, 176), _randn(dtype, 136), means
        yield OpCase(WideQKNormOp(96, 40, 1e-5, dtype), arguments, changes=(0,))


@_cases_of(lora.LoraOp)
def _lora(dtype: torch.dtype) -> Cases:
    groups = [(-1, 0, 2), (0, 2, 4), (1, 6, 3)]
    routing = lora.LoraRouting(torch.randperm(9).int(), _ints(*groups).flatten(), groups)
    down, up = _randn(dtype, 2, 32, 96, scale=0.1), _randn(dtype, 2, 80, 16, scale=0.2)
    weights = lora.LoraWeights(down, up, _ints(16, 16))
    for activation in None, dense.ActivationOp("silu", True, dtype):
        op = lora.LoraOp(96, (40, 40), 16, False, activation, dtype)
        arguments = _randn(dtype, 9, 96), _randn(dtype, 9, 80), weights, routing
        yield OpCase(op, arguments, limit=2 * TOLERANCE[dtype])
