"""Routing and experts against their reference ops, which run in float32."""

import random

import pytest
import torch

from vllm.api import ActivatedLinearOp, ActivationOp, ExpertsOp, LinearOp, RouteOp, Routing


def test_route(native, dtype):
    rng = random.Random(0)
    for _ in range(30):
        groups, members = rng.choice([1, 1, 2, 4]), rng.randint(2, 9)
        top_groups = rng.randint(1, groups)
        routing = Routing(
            experts=groups * members,
            top_k=rng.randint(1, top_groups * members),
            sigmoid=rng.random() < 0.5,
            normalize=rng.random() < 0.5,
            scale=rng.choice([1, 2.5]),
            groups=groups,
            top_groups=top_groups,
            group_leaders=rng.randint(1, 2),
        )
        op, tokens = RouteOp(rng.randint(2, 300), routing, dtype), rng.randint(1, 20)
        x = torch.randn(tokens, op.size).to(dtype)
        weight = (torch.randn(routing.experts, op.size) / op.size**0.5).to(dtype)
        bias = rng.choice([None, torch.randn(routing.experts) / 4])
        count = rng.choice([None, torch.tensor([rng.randint(0, tokens)], dtype=torch.int32)])
        vectors = [rng.choice([None, torch.randn(routing.experts)]) for _ in range(2)]
        (ids, topk_weights), expected = (
            native(op)(x, weight, bias, count, *vectors),
            op(x, weight, bias, count, *vectors),
        )
        assert torch.equal(ids, expected[0])
        torch.testing.assert_close(topk_weights[ids >= 0], expected[1][ids >= 0])
        for row in native(op)(x * torch.nan, weight, bias, None)[0].tolist():
            assert len(set(row) & set(range(routing.experts))) == routing.top_k


def random_stacks(op, count):
    """Biases are large enough to reach an activation's limits."""
    scales = {"weight": op.in_features**-0.5, "bias": 4}
    return {
        kind: (torch.randn(count, *shape) * scales[kind]).to(dtype)
        for kind, (shape, dtype) in op.tensors().items()
    }


def experts_op(bind, count, top_k, size, inner, dtype, activation, gated, bias):
    widen = LinearOp(size, (1 + gated) * inner, bias, dtype)
    narrow = LinearOp(inner, size, bias, dtype)
    gate_up = ActivatedLinearOp(bind(widen), bind(ActivationOp(activation, gated, dtype)))
    return bind(ExpertsOp(count, top_k, bind(gate_up), bind(narrow), 1024))


@pytest.mark.parametrize(
    "form", [("silu", True, False), ("clamped_swiglu", True, True), ("relu2", False, False)]
)
def test_experts_are_right_and_the_same_in_any_batch(native, dtype, assert_close, form):
    rng = random.Random(1)
    for tokens in 1, 1, 2, 7, 30, 700:
        count, size, inner = rng.randint(3, 6), rng.choice([7, 64, 601]), rng.randint(1, 90)
        kernel = experts_op(native, count, 3, size, inner, dtype, *form)
        reference = experts_op(lambda op: op, count, 3, size, inner, torch.float32, *form)
        stacks = [random_stacks(op, count) for op in (kernel.gate_up.linear, kernel.down)]
        if form[0] != "silu":  # So that results are about one, as the tolerance assumes.
            stacks[1] = {kind: each / 16 for kind, each in stacks[1].items()}
        weights = kernel.prepare(*stacks)
        exact = reference.prepare(*({k: x.float() for k, x in each.items()} for each in stacks))
        x, addend = torch.randn(2, tokens, size).to(dtype)
        addend = rng.choice([None, addend])
        topk_weights, ids = torch.randn(tokens, count).softmax(1).topk(3)
        ids = ids.int().masked_fill(torch.rand(tokens, 1) < 0.1, -1)
        out = kernel(x, ids, topk_weights, weights, addend)
        assert_close(out, reference(x.float(), ids, topk_weights, exact, addend), roundings=3)
        alone = kernel(
            x[-1:], ids[-1:], topk_weights[-1:], weights, None if addend is None else addend[-1:]
        )
        assert torch.equal(alone, out[-1:])
