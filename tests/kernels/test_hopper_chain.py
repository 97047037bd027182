"""One token's norms and linear layers, joined in a graph, against the reference ops."""

from dataclasses import replace

import pytest
import torch

from support.gpu import HALVES, assert_rows_close, gpu_platform, needs_hopper, randn
from vllm.api import (
    ActivatedLinearOp,
    ActivationOp,
    LinearOp,
    NormOp,
    QuantizedLinearOp,
    QuantScheme,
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

    def linear(self, inputs, rows, bias=False, activation=None):
        op = LinearOp(inputs, rows, bias, self.dtype)
        weight = randn(rows, inputs, dtype=self.dtype, scale=inputs**-0.5)
        tensors = {"weight": weight}
        if self.scheme:
            op = QuantizedLinearOp(**vars(op), scheme=self.scheme)
            tensors = self.scheme.quantize(weight * (0.5 + randn(rows, 1).abs()))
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
                assert_rows_close(out, expected())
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
