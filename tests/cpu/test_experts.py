"""Routing and experts against their reference ops, which run in float32."""

import random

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
        (ids, topk_weights), expected = (
            native(op)(x, weight, bias, count),
            op(x, weight, bias, count),
        )
        assert torch.equal(ids, expected[0])
        torch.testing.assert_close(topk_weights[ids >= 0], expected[1][ids >= 0])
        for row in native(op)(x * torch.nan, weight, bias, None)[0].tolist():
            assert len(set(row) & set(range(routing.experts))) == routing.top_k


def experts_op(bind, count, top_k, size, inner, dtype):
    widen, narrow = LinearOp(size, 2 * inner, False, dtype), LinearOp(inner, size, False, dtype)
    gate_up = ActivatedLinearOp(bind(widen), bind(ActivationOp("silu", True, dtype)))
    return bind(ExpertsOp(count, top_k, bind(gate_up), bind(narrow), 1024))


def test_experts_are_right_and_the_same_in_any_batch(native, dtype, assert_close):
    rng = random.Random(1)
    for tokens in 1, 1, 2, 7, 30, 700:
        count, size, inner = rng.randint(3, 6), rng.choice([7, 64, 601]), rng.randint(1, 90)
        kernel = experts_op(native, count, 3, size, inner, dtype)
        reference = experts_op(lambda op: op, count, 3, size, inner, torch.float32)
        shapes = (count, 2 * inner, size), (count, size, inner)
        stacks = [(torch.randn(shape) / shape[2] ** 0.5).to(dtype) for shape in shapes]
        weights = kernel.prepare(*({"weight": each} for each in stacks))
        exact = reference.prepare(*({"weight": each.float()} for each in stacks))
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
