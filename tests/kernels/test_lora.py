"""The LoRA kernels, against the reference."""

from dataclasses import replace

import pytest
import torch

from support.gpu import DTYPES, REAL, assert_rows_close, ints, kernel_for, randn
from vllm.api import LORA_TILE, ActivationOp, LoraOp, LoraRouting, LoraWeights
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.lora import TritonLora

# Inputs, parts, rank, lookup, and the activation's (name, gated).
CASES = {
    "merged": (600, (136, 24, 24), 32, False, None),
    "gated": (40, (24, 24), 16, False, ("silu", True)),
    "gated in one part": (40, (46,), 16, False, ("gelu_tanh", True)),
    "activated": (40, (24,), 48, False, ("relu", False)),
    "embedding": (90, (40,), 16, True, None),
}
if REAL:
    CASES["llama qkv"] = 4096, (4096, 1024, 1024), 16, False, None
    CASES["llama mlp"] = 4096, (14336, 14336), 128, False, ("silu", True)


@pytest.mark.parametrize("dtype", DTYPES if REAL else DTYPES[:1])
@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(case, dtype):
    inputs, parts, rank, lookup, activation = CASES[case]
    groups = [(-1, 0, 3), (0, 3, LORA_TILE + 2), (1, LORA_TILE + 5, 2), (2, LORA_TILE + 7, 1)]
    tiles = [groups[0], (0, 3, LORA_TILE), (0, LORA_TILE + 3, 2), *groups[2:], (0, 0, 0)]
    count = LORA_TILE + 8
    routing = LoraRouting(ints(torch.randperm(count).tolist()), ints(tiles).flatten(), groups)
    down = randn(3, len(parts), rank, inputs, dtype=dtype, scale=1 if lookup else inputs**-0.5)
    up = randn(3, sum(parts), rank, dtype=dtype, scale=rank**-0.5)
    down[1] = up[1] = torch.nan  # Stale, as the slot's adapter leaves this layer alone.
    down[2, :, 3:] = up[2, :, 3:] = 0
    down, ranks = down.flatten(1, 2), ints([rank, 0, 3])
    x = ints(range(2 * count))[::2].clone() if lookup else randn(count, inputs, dtype=dtype)
    base = randn(count, sum(parts), dtype=dtype)

    plain = activation and ActivationOp(*activation, dtype)
    op = LoraOp(inputs, parts, rank, lookup, plain, dtype)
    exact = LoraWeights(down.float(), up.float(), ranks)
    expected = op(x if lookup else x.float(), base.float().clone(), exact, routing)
    op = replace(op, activation=plain and kernel_for(plain, TritonActivation))
    kernel = kernel_for(op, TritonLora, sms=132 if REAL else 40)
    assert_rows_close(kernel(x, base, LoraWeights(down, up, ranks), routing), expected)
