"""Routing and experts against their reference ops, run in float32."""

import pytest
import torch

from support.gpu import (
    DEVICE,
    HALVES,
    REAL,
    assert_rows_close,
    ints,
    kernel_for,
    needs_hopper,
    randn,
)
from vllm.api import ActivatedLinearOp, ActivationOp, ExpertsOp, LinearOp, RouteOp, Routing
from vllm_kernels_cuda.hopper.experts import HopperExperts
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.experts import TritonExperts, TritonRoute

HALF = HALVES[0]
_GROUPED = {"experts": 60, "top_k": 6, "groups": 6, "top_groups": 3, "scale": 2.5}
ROUTINGS = {
    "softmax": Routing(experts=128, top_k=8, normalize=True),
    "groups": Routing(**_GROUPED),
    "biased groups": Routing(**_GROUPED, sigmoid=True, normalize=True, group_leaders=2),
}


@pytest.mark.parametrize(
    ("name", "size", "few_tokens"),
    [("softmax", 2100, 20), ("groups", 100, 20), ("biased groups", 300, 0)],
)
def test_route(name, size, few_tokens, monkeypatch):
    monkeypatch.setattr(TritonRoute, "_few_tokens", few_tokens)
    routing = ROUTINGS[name]
    op, x = RouteOp(size, routing, HALF), randn(19, size, dtype=HALF)
    weight = randn(routing.experts, size, dtype=HALF, scale=size**-0.5)
    bias = randn(routing.experts, scale=0.3) - 1 if routing.sigmoid else None
    x[-3:] = torch.nan
    vectors = randn(2, routing.experts) if name == "softmax" else ()
    ids, topk_weights = kernel_for(op, TritonRoute)(x, weight, bias, ints([17]), *vectors)
    expected_ids, expected_weights = op(x, weight, bias, ints([17]), *vectors)
    assert torch.equal(ids[:16], expected_ids[:16])
    assert_rows_close(topk_weights[:16], expected_weights[:16])
    assert len(set(ids[16].tolist()) & set(range(routing.experts))) == routing.top_k
    assert (ids[17:] == -1).all()


def random_stacks(op, count):
    """Biases are large enough to reach an activation's limits."""
    scales = {"weight": op.in_features**-0.5, "bias": 4}
    return {
        kind: randn(count, *shape, dtype=dtype, scale=scales[kind])
        for kind, (shape, dtype) in op.tensors().items()
    }


def check_experts(count, top_k, size, inner, dtype, token_counts, kind=TritonExperts, form="silu"):
    gated, bias = form != "relu2", form == "clamped_swiglu"
    activation = ActivationOp(form, gated, dtype)
    widen = LinearOp(size, (1 + gated) * inner, bias, dtype)
    down = LinearOp(inner, size, bias, dtype)
    op = ExpertsOp(count, top_k, ActivatedLinearOp(widen, activation), down, 1)
    ours = ActivatedLinearOp(widen, kernel_for(activation, TritonActivation))
    kernel = kernel_for(ExpertsOp(count, top_k, ours, down, 1), kind)
    stacks = random_stacks(widen, count), random_stacks(down, count)
    weights = kernel.prepare(*stacks)
    reference = op.prepare(*({k: x.float() for k, x in each.items()} for each in stacks))
    for tokens in token_counts:
        x, topk_weights = randn(tokens, size, dtype=dtype), randn(tokens, top_k)
        popularity = torch.linspace(3, -3, count, device=DEVICE)  # Some experts get no token.
        ids = (randn(tokens, count) + popularity).topk(top_k).indices.int()
        ids[1::5, 1], topk_weights[1::5, 1] = -1, torch.nan
        addend = randn(tokens, size, dtype=dtype, scale=0.3) if tokens % 2 else None
        expected = op(x.float(), ids, topk_weights, reference, addend)
        assert_rows_close(kernel(x, ids, topk_weights, weights, addend), expected)


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_experts_of_awkward_sizes(dtype):
    check_experts(6, 3, 136, 40, dtype, [1, 6, 61] if dtype == HALF else [1, 6])


@pytest.mark.parametrize("form", ["clamped_swiglu", "relu2"])
def test_biased_and_ungated_experts(form):
    check_experts(4, 3, 72, 40, HALF, [1, 6, 21], form=form)


def test_a_few_tokens_that_are_not_grouped():
    check_experts(24, 2, 64, 16, HALF, [2, 3])


def test_every_tiling():
    if REAL:
        check_experts(128, 8, 2048, 768, HALF, [1, 4, 5, 100, 250, 700, 4001])
    else:
        check_experts(2, 2, 64, 96, HALF, [1100])


@needs_hopper
def test_experts_that_fill_hoppers_tiles():
    check_experts(64, 6, 2048, 1408, HALF, [100, 700, 4001], HopperExperts)
    check_experts(3, 2, 192, 64, HALVES[-1], [131, 5000], HopperExperts)


@needs_hopper
def test_biased_and_ungated_experts_of_published_sizes():
    check_experts(32, 4, 2880, 2880, HALF, [1, 9, 700, 4001], HopperExperts, "clamped_swiglu")
    check_experts(32, 6, 2688, 1856, HALF, [1, 9, 100, 4001], HopperExperts, "relu2")
