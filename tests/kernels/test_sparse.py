"""Sparse attention's kernels, against their references. All that may not be read is NaN."""

from dataclasses import replace

import pytest
import torch

from support.gpu import (
    DEVICE,
    HALVES,
    REAL,
    assert_rows_close,
    costly,
    ints,
    kernel_for,
    randn,
)
from vllm.api import IndexOp, Pages, PoolOp, SparseAttentionOp, StoreOp
from vllm_kernels_triton.sparse import TritonIndex, TritonPool, TritonSparseAttention, TritonStore

pytestmark = costly
LONG = 20000 if REAL else 150
SOME_DTYPES = [torch.bfloat16 if REAL else torch.float32]


def paged(size, ratio=1, dtype=torch.float32, block=16, requests=((LONG, 2), (3, 1), (40, 3))):
    """Each request has (tokens before, tokens now), in shuffled blocks. One token is padding."""
    columns = -(-max(map(sum, requests)) // block) + 1
    table = (torch.randperm(len(requests) * columns, device=DEVICE).int() + 1).view(-1, columns)
    cache = randn(table.numel() + 1, -(-block // ratio), size).fill_(torch.nan)
    for row, length in enumerate(map(sum, requests)):
        last = torch.arange(1, length // ratio + 1, device=DEVICE) * ratio - 1
        cache[table[row, last // block], last % block // ratio] = randn(len(last), size)
    tokens = [(row, start + i) for row, (start, n) in enumerate(requests) for i in range(n)]
    rows, positions = (ints([*each, 0]) for each in zip(*tokens, strict=True))
    slots = table[rows, positions // block] * block + positions % block
    slots[-1] = -1
    return Pages(cache.to(dtype), table, rows, positions, slots, block, ratio)


def limit(dtype):
    return max(1e-4, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("ratio", [1, 4, 44])
@pytest.mark.parametrize("dtype", [HALVES[0], torch.float8_e4m3fn])
def test_store(ratio, dtype):
    pages, whole = paged(48, ratio, dtype, requests=((42, 7), (3, 1))), randn(9, 64, scale=300)
    x, more = whole.to(HALVES[0])[:, 16:].split([32, 16], dim=1)
    expected = pages._replace(cache=pages.cache.clone())
    StoreOp()(expected, x, more)
    assert not expected.cache.float().nan_to_num().equal(pages.cache.float().nan_to_num())
    kernel_for(StoreOp(), TritonStore)(pages, x, more)
    assert expected.cache.float().nan_to_num().equal(pages.cache.float().nan_to_num())


@pytest.mark.parametrize(
    ("ratio", "gated", "overlap"), [(4, False, False), (4, True, True), (44, True, False)]
)
def test_pool(ratio, gated, overlap):
    dim, dtype = 200, HALVES[0]
    pages = paged(dim * (1 + gated) * (1 + overlap), 1, dtype, requests=((42, 3), (2, 3)))
    op, bias = PoolOp(dim, ratio, overlap, dtype), randn(ratio, dim * (1 + overlap))
    results = (x(pages, bias if gated else None) for x in (kernel_for(op, TritonPool), op))
    torch.testing.assert_close(*results, atol=limit(dtype), rtol=limit(dtype))


def index_kernel(op):
    kernel = kernel_for(op, TritonIndex)
    if not REAL:  # Rows then take several tiles, and a step several launches.
        kernel._lanes, kernel._max_scores = 32, 1000
    return kernel


@pytest.mark.parametrize("dtype", SOME_DTYPES)
@pytest.mark.parametrize(
    ("heads", "dim", "ratio", "top_k"),
    [(64, 128, 1, 2048), (4, 256, 4, 512), (3, 16, 1, 13)]
    if REAL
    else [(3, 16, 1, 13), (17, 32, 4, 8)],
)
def test_index_chooses_as_the_reference(heads, dim, ratio, top_k, dtype):
    """Small integers make scores exact, and many of them equal."""
    requests = (LONG, 2), (3, 1), (ratio * top_k - 1, 2), (ratio * top_k * 3 // 2, 1)
    pages, op = paged(dim, ratio, dtype, requests=requests), IndexOp(heads, dim, top_k, dtype)
    pages.cache.round_()
    queries, weights = (
        randn(7, heads, dim, dtype=dtype).round(),
        randn(7, heads, dtype=dtype).round(),
    )
    for factors in weights, None:
        actual, expected = (x(queries, factors, pages) for x in (index_kernel(op), op))
        assert (actual < 0).equal(expected < 0)
        assert actual.sort().values.equal(expected.sort().values)


@pytest.mark.parametrize("pattern", ["equal", "rising", "falling", "few lanes", "nan"])
def test_top_k_of_awkward_scores(pattern):
    top_k, length, lanes = (2048, 130000, 4096) if REAL else (12, 300, 32)
    pages, places = paged(16, requests=((length - 1, 1),)), torch.arange(length, device=DEVICE)
    scores = {"equal": places * 0, "rising": places + 1, "falling": length - places}.get(pattern)
    if scores is None:  # The highest crowd into a quarter of the lanes, so the first bound is low.
        scores = torch.randperm(length, device=DEVICE) + length * (places % lanes < lanes // 4)
    scores = scores.float().masked_fill((places % 3 == 0) & (pattern == "nan"), torch.nan)
    pages.cache[pages.table[0, places // 16], places % 16] = scores[:, None]
    op, queries = IndexOp(1, 16, top_k, torch.float32), torch.ones(2, 1, 16, device=DEVICE)
    actual, expected = (x(queries, None, pages)[0].sort().values for x in (index_kernel(op), op))
    assert len(actual.unique()) == top_k and actual[0] >= 0 and actual[-1] < length
    assert pattern == "nan" or actual.equal(expected)


WIDE = 512 if REAL else 32
KINDS = {  # The op's fields, the ratio, and whether entries are chosen.
    "MLA": ({"heads": 128 if REAL else 20, "dim": WIDE, "extra_dim": 64 if REAL else 16}, 1, True),
    "groups": (
        {"heads": 6, "kv_heads": 2, "dim": WIDE // 2, "own_values": True, "span": 4},
        1,
        True,
    ),
    "window and chosen": ({"heads": 4, "dim": WIDE, "window": 24}, 4, True),
    "window and all": ({"heads": 4, "dim": WIDE, "window": 24}, 32, False),
    "window alone": ({"heads": 4, "dim": WIDE, "window": 24}, 0, False),
}


@pytest.mark.parametrize("dtype", SOME_DTYPES)
@pytest.mark.parametrize("sms", [1, 132 if REAL else 14], ids=["whole", "split"])
@pytest.mark.parametrize("kind", KINDS)
def test_attention(kind, sms, dtype, cache_dtype=None):
    fields, ratio, chooses = KINDS[kind]
    op = SparseAttentionOp(**{"kv_heads": 1} | fields, scale=WIDE**-0.5, dtype=dtype)
    size = op.kv_heads * (op.dim * (1 + op.own_values) + op.extra_dim)
    pages = paged(size, ratio, cache_dtype or dtype) if ratio else None
    recent = paged(size, 1, cache_dtype or dtype) if op.window else pages if op.span > 1 else None
    chosen, top_k = None, 300 if REAL else 18
    if chooses:
        chosen = torch.full((7, top_k), -1, dtype=torch.int32, device=DEVICE)
        for own, count in zip(chosen, (pages.lengths() // (ratio * op.span)).tolist(), strict=True):
            own[:count] = torch.randperm(count)[:top_k]
    queries = randn(7, op.heads, op.dim, dtype=dtype)
    extra = randn(7, op.heads, op.extra_dim, dtype=dtype) if op.extra_dim else None
    others = pages, chosen, recent, randn(op.heads, scale=3) if op.window else None
    actual = kernel_for(op, TritonSparseAttention, sms=sms)(queries, extra, *others)
    expected = replace(op, dtype=torch.float32)(queries.float(), extra, *others)
    assert_rows_close(actual[:-1].flatten(1), expected[:-1].flatten(1), limit(dtype))
    assert not actual[-1].any()


def test_attention_to_an_8_bit_cache():
    test_attention("MLA", 1, HALVES[0], torch.float8_e4m3fn)
