"""One token's norms and linear layers, joined in a graph, against the reference ops."""

from dataclasses import replace

import pytest
import torch

from support.gpu import HALVES, assert_rows_close, gpu_platform, needs_hopper, randn
from vllm.api import (
    ActivatedLinearOp,
    ActivationOp,
    ExpertsOp,
    LinearOp,
    MultiplyOp,
    NormOp,
    QuantizedLinearOp,
    QuantScheme,
    RouteOp,
    Routing,
    SigmoidGateOp,
)
from vllm.ops.base import OpBinder
from vllm.ops.hooks import offered_kernels
from vllm_kernels_cuda.hopper.quantized import HopperQuantizedLinear

pytestmark = needs_hopper
_FP8 = QuantScheme(element="fp8", activations="fp8")
SCHEMES = {
    "plain": None,
    "fp8": _FP8,
    "fp8 blocks": replace(_FP8, group=128),
    "4 bits": QuantScheme(bits=4, group=128),
    "4 bits with offsets": QuantScheme(bits=4, group=128, offsets=True),
}


class Layers:
    """Each checks its own result, from the inputs that it got, when `check` is called."""

    def __init__(self, dtype, scheme=None):
        self.platform, self.dtype, self.scheme = gpu_platform(), dtype, scheme
        self.bind = OpBinder(self.platform, offered_kernels(self.platform)).bind
        self.calls = []

    def linear(self, inputs, rows, bias=False, activation=None, uneven=False):
        op = LinearOp(inputs, rows, bias, self.dtype)
        weight = randn(rows, inputs, dtype=self.dtype, scale=inputs**-0.5)
        tensors = {"weight": weight}
        if self.scheme:
            op = QuantizedLinearOp(**vars(op), scheme=self.scheme)
            tensors = self.scheme.quantize(weight * (0.5 + randn(rows, 1).abs()))
            if uneven:
                tensors["scales"][rows // 2 :] *= 3
            weight = self.scheme.dequantize(tensors)
        if bias:
            tensors["bias"] = randn(rows, dtype=self.dtype)
        kernel, activate = self.bind(op), lambda x: x
        if activation:
            activate = ActivationOp(activation, activation == "silu", self.dtype)
            kernel = self.bind(ActivatedLinearOp(kernel, self.bind(activate)))
        weights = kernel.prepare(tensors)

        def run(x):
            out = kernel(x, weights)
            expected = lambda: activate(x.float() @ weight.float().T + tensors.get("bias", 0))  # noqa: E731
            self.calls.append((out, expected))
            return out

        return run

    def norm(self, size):
        op, gain = (
            NormOp(size, 1e-5, False, self.dtype),
            1 + randn(size, dtype=self.dtype, scale=0.2),
        )
        kernel = self.bind(op)

        def run(x, residual):
            results = kernel(x, residual, gain)
            for i, result in enumerate(results):
                self.calls.append((result, lambda i=i: op(x, residual, gain)[i].float()))
            return results

        return run

    def router(self, size, routing, constants=False):
        op = RouteOp(size, routing, self.dtype)
        weight = randn(routing.experts, size, dtype=self.dtype, scale=size**-0.5)
        bias, *others = 0.5 + randn(3, routing.experts, scale=0.1) if constants else [None]
        kernel = self.bind(op)

        def run(x):
            results = kernel(x, weight, bias, None, *others)
            for i, result in enumerate(results):
                self.calls.append((result, lambda i=i: op(x, weight, bias, None, *others)[i]))
            return results

        return run

    def experts(self, routing, size, inner, activation, scheme):
        gated, bias = activation != "relu2", activation == "clamped_swiglu"
        activate, ops, stacks, exact = ActivationOp(activation, gated, self.dtype), [], [], []
        for inputs, rows in (size, (1 + gated) * inner), (inner, size):
            op = LinearOp(inputs, rows, bias, self.dtype)
            weights = randn(routing.experts, rows, inputs, dtype=self.dtype, scale=inputs**-0.5)
            tensors = [{"weight": weight} for weight in weights]
            if scheme:
                op = QuantizedLinearOp(**vars(op), scheme=scheme)
                tensors = [scheme.quantize(each * (0.5 + randn(rows, 1).abs())) for each in weights]
                weights = torch.stack([scheme.dequantize(each) for each in tensors])
            biases = {"bias": randn(routing.experts, rows, dtype=self.dtype, scale=3)}
            stacked = {kind: torch.stack([each[kind] for each in tensors]) for kind in tensors[0]}
            ops.append(op)
            stacks.append(stacked | (biases if bias else {}))
            exact.append((weights.float(), biases["bias"].float() * bias))
        gate_up = self.bind(ActivatedLinearOp(self.bind(ops[0]), self.bind(activate)))
        kernel = self.bind(ExpertsOp(routing.experts, routing.top_k, gate_up, self.bind(ops[1]), 1))
        packed = kernel.prepare(*stacks)

        def expected(x, ids, topk_weights, addend):
            (up, up_bias), (down, down_bias) = ((each[ids[0]] for each in pair) for pair in exact)
            hidden = activate(up @ x[0].float() + up_bias).float()
            total = topk_weights @ ((down @ hidden[..., None])[..., 0] + down_bias)
            return total if addend is None else total + addend

        def run(x, ids, topk_weights, addend=None):
            out = kernel(x, ids, topk_weights, packed, addend)
            self.calls.append((out, lambda: expected(x, ids, topk_weights, addend)))
            return out

        return run

    def sigmoid_gate(self, size):
        op = SigmoidGateOp(size, self.dtype)
        kernel = self.bind(op)

        def run(x, gate):
            out = kernel(x, gate)
            self.calls.append((out, lambda: op(x.float(), gate)))
            return out

        return run

    def check(self, step, x):
        """Returns the number of links in the graph's last launch."""

        def fresh():
            self.calls.clear()
            return step()

        replay = self.platform.capture(fresh)
        for _ in range(3):  # Both mailboxes are used, and used again.
            x.normal_()
            replay()
            for out, expected in self.calls:
                if out.is_floating_point():
                    assert_rows_close(out, expected())
                else:
                    assert out.equal(expected())
        return len(self.platform.chains._open.links)


@pytest.fixture(autouse=True)
def _only_what_is_used_compiles(monkeypatch):
    monkeypatch.setattr("vllm_kernels_cuda.hopper.matmul.Matmuls.compile", lambda *_: None)
    monkeypatch.setattr(HopperQuantizedLinear, "multiply_many", lambda *_: None)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(("size", "inner"), [(256, 768), (3584, 18944)])
def test_from_one_attention_to_the_next(name, dtype, size, inner):
    layers = Layers(dtype, SCHEMES[name])
    output, qkv = layers.linear(512, size), layers.linear(size, 1160, True, "gelu")
    gate_up, down = layers.linear(size, 2 * inner, True, "silu"), layers.linear(inner, size)
    norms, x = (layers.norm(size), layers.norm(size)), randn(1, 512 + size, dtype=dtype)

    def step():
        hidden, residual = norms[0](output(x[:, :512]), x[:, 512:])
        return qkv(norms[1](down(gate_up(hidden)), residual)[0])

    assert layers.check(step, x) == 4


_MXFP4 = QuantScheme(element="fp4", bits=4, group=32)
MIXTURES = {  # The routing, the sizes, the activation and the experts' scheme.
    "plain": (Routing(experts=128, top_k=8, normalize=True), 2048, 768, "silu", None),
    "ungated": (Routing(experts=40, top_k=6, sigmoid=True, scale=2.5), 2688, 1856, "relu2", None),
    "many": (Routing(experts=512, top_k=10), 256, 64, "silu", None),
    "fp8": (Routing(experts=8, top_k=3), 512, 384, "silu", _FP8),
    "fp8 blocks": (Routing(experts=64, top_k=8), 2048, 512, "silu", SCHEMES["fp8 blocks"]),
    "fp4": (Routing(experts=8, top_k=4, normalize=True), 2880, 2880, "clamped_swiglu", _MXFP4),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_of_experts(name, dtype):
    """In float16 it also has a shared expert with a gate, and its router has every constant."""
    routing, size, *rest = MIXTURES[name]
    layers, is_full = Layers(dtype), dtype == torch.float16
    router, experts = layers.router(size, routing, is_full), layers.experts(routing, size, *rest)
    square, gate, scale = (
        layers.linear(size, size),
        layers.linear(size, 1),
        layers.sigmoid_gate(size),
    )
    norms, x = (layers.norm(size), layers.norm(size)), randn(1, size, dtype=dtype)

    def step():
        hidden, residual = norms[0](square(x), None)
        choice, shared = router(hidden), None
        if is_full:
            share = gate(hidden)
            shared = scale(square(square(hidden)), share)
        return square(norms[1](experts(hidden, *choice, shared), residual)[0])

    assert layers.check(step, x) == 5 + 3 * is_full


def test_a_norms_results_are_scaled_in_its_link():
    layers = Layers(HALVES[0])
    square, norm, multiply = (
        layers.linear(512, 512),
        layers.norm(512),
        layers.bind(MultiplyOp(512, HALVES[0])),
    )
    x, factor = randn(1, 512, dtype=HALVES[0]), randn(1, 1, dtype=HALVES[0])

    def step():
        hidden, stream = norm(square(x), x)
        terms = norm(square(hidden), None)[0], stream
        scaled = [multiply(term, factor) for term in terms]
        layers.calls += [
            (y, lambda x=x: x.float() * factor) for x, y in zip(terms, scaled, strict=True)
        ]
        return square(norm(*scaled)[0])

    assert layers.check(step, x) == 4


def test_rows_with_scales_of_their_own():
    """As when parts that are narrower than a block are merged."""
    layers, x = Layers(HALVES[0], SCHEMES["fp8 blocks"]), randn(1, 512, dtype=HALVES[0])
    wide, narrow = layers.linear(512, 512), layers.linear(512, 64, uneven=True)
    assert layers.check(lambda: narrow(wide(x)), x) == 2


def test_experts_that_are_parted_from_their_router():
    (routing, size, *rest), layers = MIXTURES["many"], Layers(HALVES[0])
    router, experts = layers.router(size, routing), layers.experts(routing, size, *rest)
    x = randn(1, size, dtype=HALVES[0])
    assert layers.check(lambda: experts(x, *router(x), x * 2), x) == 1


def test_other_work_and_views_keep_their_place_in_the_order():
    layers = Layers(HALVES[0])
    square, wide, norm = layers.linear(512, 512), layers.linear(512, 1024), layers.norm(512)
    x = randn(1, 512, dtype=HALVES[0])

    def step():
        hidden, residual = norm(square(x) * 2, None)
        again = square(wide(hidden)[:, 512:]) + square(hidden)
        hidden, residual = norm(norm(again, None)[0], residual)
        for _ in range(8):  # More than one launch holds.
            hidden = square(hidden)
        return hidden

    assert layers.check(step, x) > 1


def test_nan_passes_through():
    layers = Layers(HALVES[0])
    square, norm, x = layers.linear(512, 512), layers.norm(512), randn(1, 512, dtype=HALVES[0])
    replay = layers.platform.capture(lambda: square(norm(square(norm(x, None)[1]), x)[0]))
    x.view(torch.int16).fill_(-1)  # The bits of an empty mailbox.
    assert replay().isnan().all()
