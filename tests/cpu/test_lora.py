"""The LoRA kernel against its reference op, which runs in float32."""

import random

import pytest
import torch

from vllm.api import LORA_TILE, ActivationOp, LoraOp, LoraRouting, LoraWeights


def routing_of(slots):
    groups, first = [], 0
    for slot, count in enumerate((slots + 1).bincount().tolist(), -1):
        groups.append((slot, first, count))
        first += count
    tiles = [
        (slot, first + done, min(LORA_TILE, count - done))
        for slot, first, count in groups
        for done in range(0, count, LORA_TILE)
    ]
    spare = torch.tensor([*tiles, (0, 0, 0)], dtype=torch.int32)
    return LoraRouting(slots.argsort(stable=True).int(), spare.flatten(), groups)


@pytest.mark.parametrize(
    ("inputs", "parts", "rank", "lookup", "activation"),
    [
        (603, (1100, 1, 27), 48, False, None),
        (64, (24, 24), 16, False, ("silu", True)),
        (3, (46,), 32, False, ("gelu_tanh", True)),
        (40, (24,), 16, False, ("relu", False)),
        (90, (41,), 32, True, None),
    ],
)
def test_lora_is_right_and_the_same_in_any_batch(
    native, dtype, assert_close, inputs, parts, rank, lookup, activation
):
    reference = LoraOp(
        inputs, parts, rank, lookup, activation and ActivationOp(*activation, dtype), dtype
    )
    bound = reference.activation and native(reference.activation)
    kernel = native(LoraOp(inputs, parts, rank, lookup, bound, dtype))
    ranks = torch.tensor([rank, 0, 3, rank - 15], dtype=torch.int32)
    down = torch.randn(4, len(parts), rank, inputs) / (1 if lookup else inputs**0.5)
    up = torch.randn(4, sum(parts), rank) / rank**0.5
    for slot, used in enumerate(ranks):
        down[slot, :, used:] = up[slot, :, used:] = 0 if used else torch.nan  # Or stale.
    weights = LoraWeights(down.flatten(1, 2).to(dtype), up.to(dtype), ranks)
    exact = LoraWeights(weights.lora_a.float(), weights.lora_b.float(), ranks)
    rng = random.Random(0)
    for tokens in 1, 9, 6 * LORA_TILE:
        slots, base = torch.randint(-1, 4, (tokens,)), torch.randn(tokens, sum(parts)).to(dtype)
        ids, rows = torch.randint(inputs, (tokens,)).int(), torch.randn(tokens, inputs).to(dtype)
        x, routing = ids if lookup else rows, routing_of(slots)
        out = kernel(x, base.clone(), weights, routing)
        expected = reference(ids if lookup else rows.float(), base.float().clone(), exact, routing)
        assert_close(out, expected, roundings=4 if activation else 2)
        for i in rng.choices(range(tokens), k=5):
            alone = kernel(x[[i]], base[[i]], weights, routing_of(slots[[i]]))
            assert torch.equal(alone, out[[i]])
