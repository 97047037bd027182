"""An attention backend gives the reference's results, which are worked out in float32."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pytest
import torch
from torch import Tensor

from vllm.cache.spec import Retention
from vllm.ops.attention import AttentionBackend, AttentionSpec, AttentionWeights, BatchLayout
from vllm.ops.image_attention import ImageAttention
from vllm.ops.mla import MLASpec, MLAWeights
from vllm.ops.staging import STAGING_SLACK, Staging
from vllm.platform import Platform, StepShape
from vllm.plugins.kinds import ATTENTION_BACKENDS
from vllm.testing.platforms import OnPlatform
from vllm.testing.tensors import assert_rows_close

Steps = Sequence[Sequence[int]]  # Each step gives the tokens that each row brings.

STEPS = (1, 70, 300, 64), (1, 1, 1, 1), (140, 1, 2, 0), (0, 0, 1, 0), (1, 0, 1, 1)
PLAIN = AttentionSpec(
    num_heads=4,
    num_kv_heads=2,
    head_dim=128,
    scale=0.15,
    retention=Retention(),
    qk_norm_eps=None,
    rotary_dim=128,
    dtype=torch.float32,
    block_size=64,
    max_num_seqs=64,
)
_WINDOWED = replace(PLAIN, retention=Retention(100), head_dim=64, rotary_dim=64)
SPECS = {
    "plain": PLAIN,
    "normed": replace(PLAIN, qk_norm_eps=1e-6, num_heads=8),
    "window": replace(_WINDOWED, block_size=16),
    "odd": replace(PLAIN, num_heads=3, num_kv_heads=1, head_dim=80, rotary_dim=24, block_size=8),
    "no-rope": replace(PLAIN, num_heads=2, head_dim=16, rotary_dim=0, block_size=128),
    "wide": replace(PLAIN, num_heads=1, num_kv_heads=1, head_dim=256, scale=0.1, rotary_dim=256),
    "sinks": replace(_WINDOWED, num_heads=8, num_kv_heads=1, sinks=True),
    "chunked": replace(_WINDOWED, retention=Retention(72), chunked=True),
    "shared": replace(_WINDOWED, qk_norm_eps=1e-6, value_norm=True, shared_cache=True),
    "images": replace(_WINDOWED, qk_norm_eps=1e-6, rotary_dim=32, rope_rows=True, readable=True),
    "widest": replace(
        PLAIN,
        num_heads=2,
        num_kv_heads=1,
        head_dim=512,
        scale=0.07,
        qk_norm_eps=1e-6,
        rotary_dim=512,
        value_norm=True,
        keys_as_values=True,
    ),
}
# Those that a backend lists are tried together.
_OPTIONS = {
    "rotary_interleaved": True,
    "soft_cap": 2.0,
    "alibi_slopes": (0.5, 0.1, 0.02, 0.004),
    "sinks": True,
}


class AttentionRun:
    """One backend with its own cache, and no engine. All that was never written is NaN."""

    def __init__(self, backend: AttentionBackend, table: np.ndarray, offset: int = 0) -> None:
        self.backend, self.table = backend, table + offset
        self.cache = backend.allocate(int(self.table.max()) + 1).fill_(torch.nan)

    def step(
        self,
        qkv: Tensor,
        weights: Any,
        rows: np.ndarray,
        starts: np.ndarray,
        counts: np.ndarray,
        shape: StepShape,
    ) -> Tensor:
        words = 2 * shape.tokens + self.backend.staging_words(shape.tokens) + STAGING_SLACK
        size, staging = self.backend.spec.block_size, Staging(self.backend.platform, words)
        positions = np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
        slots = self.table[rows.repeat(counts), positions // size] * size + positions % size
        table = torch.tensor(self.table, device=self.cache.device)
        placed = staging.ints(positions, shape.tokens), staging.ints(slots, shape.tokens, fill=-1)
        layout = BatchLayout(shape, rows, starts, counts, self.table, table, *placed)
        plan = self.backend.plan(layout, staging)
        staging.flush()
        forward = self.backend.forward
        if self.backend.spec.readable:  # The middle of each long run of tokens is an image.
            runs = zip((counts.cumsum() - counts).tolist(), counts.tolist(), strict=True)
            images = [(first + count // 4, count // 2) for first, count in runs if count > 8]
            forward = ImageAttention(self.backend, layout, images).forward
        return forward(qkv, weights, self.cache, plan)[: len(positions)]

    def drop_blocks(self, lengths: np.ndarray) -> None:
        """Spoil those behind each row's window, as their next owner might."""
        spec = self.backend.spec
        for blocks, length in zip(self.table, lengths.tolist(), strict=True):
            for block in blocks[: spec.retention.first_needed(length) // spec.block_size]:
                self.cache[block].fill_(torch.nan)


def random_weights(
    spec: AttentionSpec, rope: Tensor | None, device: torch.device | str
) -> tuple[Any, int]:
    """And the width of what a token brings."""

    def randn(*shape: int, scale: float) -> Tensor:
        return (torch.randn(shape, device=device) * scale).to(spec.dtype)

    heads = spec.num_heads
    # Some values overflow.
    scales = torch.tensor([0.031, 0.007], device=device) if spec.cache_dtype else None
    if not isinstance(spec, MLASpec):
        q_norm, k_norm = 1 + randn(2, spec.head_dim, scale=0.2) if spec.qk_norm_eps else [None] * 2
        width = (heads + (1 if spec.keys_as_values else 2) * spec.num_kv_heads) * spec.head_dim
        sinks = 2 + 2 * torch.randn(heads, device=device) if spec.sinks else None
        return AttentionWeights(rope, q_norm, k_norm, scales, sinks), width
    assert rope is not None
    latent, rotary = spec.latent_dim, spec.rotary_dim
    shapes = (heads, spec.head_dim - rotary, latent), (heads, spec.value_dim, latent)
    keys, values = (randn(*shape, scale=latent**-0.5) for shape in shapes)
    weights = MLAWeights(rope, 1 + randn(latent, scale=0.2), keys, values, scales)
    return weights, heads * spec.head_dim + latent + rotary


def check_attention(
    backend: AttentionBackend,
    steps: Steps = STEPS,
    padded: bool = False,
    offset: int = 0,
    limit: float | None = None,
) -> None:
    """Over shuffled blocks from `offset` on. If `padded`, steps have graphs' shapes."""
    spec, platform, device = backend.spec, backend.platform, backend.platform.device
    torch.manual_seed(0)
    lengths = np.zeros(len(steps[0]), np.int32)
    columns = -(-int(np.sum(steps, 0).max()) // spec.block_size)
    blocks = 1 + np.random.default_rng(0).permutation(len(lengths) * columns).astype(np.int32)
    table = blocks.reshape(-1, columns)
    ours = AttentionRun(backend, table, offset)
    kind = ATTENTION_BACKENDS.load(spec.reference)
    reference = AttentionRun(kind(replace(spec, dtype=torch.float32), platform), table)
    angles = 3 * torch.randn(columns * spec.block_size, spec.rotary_dim // 2, device=device)
    rope = torch.cat([angles.cos(), angles.sin()], 1) if spec.rotary_dim else None
    weights, width = random_weights(spec, rope, device)
    exact = weights._make(each if each is None else each.float() for each in weights)
    widths = [width, spec.num_heads * spec.head_dim] if spec.shared_cache else [width]
    for step in np.array(steps, np.int32):
        rows = np.flatnonzero(step).astype(np.int32)
        shape = StepShape(int(step.sum()), decode_only=bool(step.max() == 1))
        if padded:
            larger = (each for each in platform.graph_shapes() if each.tokens > shape.tokens)
            shape = min((each for each in larger if each[1:] == shape[1:]), default=shape)
        where = rows, lengths[rows], step[rows], shape
        if spec.rope_rows:
            chosen = torch.randint(len(angles), (shape.tokens,), dtype=torch.int32, device=device)
            weights, exact = (each._replace(rope_rows=chosen) for each in (weights, exact))
        for features in widths:
            qkv = torch.randn(shape.tokens, features, device=device).to(spec.dtype)
            expected = reference.step(qkv.to(torch.float32, copy=True), exact, *where)
            assert_rows_close(ours.step(qkv, weights, *where), expected, limit)
        lengths += step
        ours.drop_blocks(lengths)


class AttentionSuite(OnPlatform):
    """Set `backend`, and `device`. It must serve the spec "plain", and may refuse the others."""

    backend: ClassVar[str]  # Its name.
    dtypes: ClassVar[Sequence[torch.dtype]] = (torch.float32,)
    specs: ClassVar[Mapping[str, AttentionSpec]] = SPECS
    steps: ClassVar[Steps] = STEPS

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "name" in metafunc.fixturenames:
            metafunc.parametrize("name", list(self.specs))
        if "dtype" in metafunc.fixturenames:
            metafunc.parametrize("dtype", self.dtypes, ids=str)

    def test_steps(self, platform: Platform, name: str, dtype: torch.dtype) -> None:
        backend = self.make(platform, self.specs[name], name == "plain", dtype=dtype)
        check_attention(backend, self.steps)

    def test_options_in_padded_steps(self, platform: Platform) -> None:
        kind = ATTENTION_BACKENDS.load(self.backend)
        options = {name: value for name, value in _OPTIONS.items() if name in kind.options}
        backend = self.make(platform, self.specs["plain"], True, dtype=self.dtypes[0], **options)
        check_attention(backend, self.steps, padded=backend.capturable)

    def make(
        self, platform: Platform, spec: AttentionSpec, needed: bool, **changes: Any
    ) -> AttentionBackend:
        kind = ATTENTION_BACKENDS.load(self.backend)
        spec = replace(spec, block_size=kind.block_size or spec.block_size, **changes)
        if lacking := [option for option in spec.options() if option not in kind.options]:
            pytest.skip(f"{self.backend} lacks {', '.join(lacking)}")
        if reason := kind.refusal(spec, platform):
            assert not needed, f"{self.backend} refuses a plain spec: {reason}"
            pytest.skip(f"{self.backend} refuses it: {reason}")
        return kind(spec, platform)
