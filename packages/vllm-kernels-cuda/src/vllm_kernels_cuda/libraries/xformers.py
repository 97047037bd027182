"""xFormers for prompts, on a copy of their keys. The Triton kernels do the rest.

Its own paged attention has no sliding window, and its masks can't be captured.
"""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from vllm.api import AttentionSpec, AttentionWeights, BatchLayout, Platform, Staging
from vllm_kernels_cuda.libraries import library_refusal
from vllm_kernels_triton.attention import TritonAttention

_COPY_BYTES = 2**28  # Requests share a call while their keys and values fit in this.


class Call(NamedTuple):
    tokens: Tensor  # The queries' places in the batch.
    blocks: Tensor  # For each key.
    offsets: Tensor
    mask: Any


class XFormersAttention(TritonAttention):
    captures_prefill = False
    options: ClassVar[tuple[str, ...]] = (
        "rotary_interleaved",
        "bidirectional",
        "rope_rows",
        "readable",
    )

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        from xformers.ops import fmha

        super().__init__(spec, platform)
        self._library = fmha

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        _load_cuda_12()
        reason = super().refusal(spec, platform)
        if reason := reason or library_refusal("xformers.ops.fmha", "xformers", spec):
            return reason
        from xformers._cpp_lib import _built_with_cuda

        if platform.device.type == "cuda" and not _built_with_cuda:
            return "xformers can't load its extension. Install the extra 'xformers', whole"
        return None

    def plan(self, layout: BatchLayout, staging: Staging) -> Any:
        """Its `q_tiles`, which only `_prefill` reads, are the library's calls."""
        plan: Any = super().plan(layout, staging)
        if plan.q_tiles is None:
            return plan
        return plan._replace(q_tiles=[self._call(layout, *each) for each in self._groups(layout)])

    def _groups(self, layout: BatchLayout) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Requests with several tokens, by their places, and the first key that each reads."""
        spec, places = self.spec, np.flatnonzero(layout.counts > 1)
        firsts = np.array([*map(spec.retention.first_needed, layout.starts[places])], np.int32)
        keys = (layout.starts + layout.counts)[places] - firsts
        groups = (keys.cumsum() - keys) // (_COPY_BYTES * spec.block_size // self.block_bytes())
        return ((places[groups == each], firsts[groups == each]) for each in np.unique(groups))

    def _call(self, layout: BatchLayout, places: np.ndarray, firsts: np.ndarray) -> Call:
        spec, counts = self.spec, layout.counts[places]
        lengths = layout.starts[places] + counts - firsts
        mask = self._library.attn_bias.BlockDiagonalMask.from_seqlens(
            counts.tolist(), lengths.tolist(), device=self.platform.device
        )
        if spec.retention.window:
            mask = mask.make_local_attention_from_bottomright(spec.retention.window)
        elif not spec.bidirectional:
            mask = mask.make_causal_from_bottomright()
        tokens = _ranges(layout.counts.cumsum()[places] - counts, counts)
        columns, offsets = np.divmod(_ranges(firsts, lengths), spec.block_size)
        blocks = layout.table[layout.rows[places].repeat(lengths), columns]
        upload = self.platform.upload
        return Call(upload(tokens), upload(blocks), upload(offsets), mask)

    def _prefill(
        self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Any, out: Tensor
    ) -> None:
        spec = self.spec
        for tokens, blocks, offsets, mask in plan.q_tiles:
            # Each is [1, tokens, KV heads, queries that share one, head_dim].
            query = qkv[None, tokens, : out.shape[1]]
            query = query.unflatten(2, (spec.num_kv_heads, -1, spec.head_dim))
            pairs = cache[blocks, :, :, offsets][None, :, :, None]
            key, value = pairs.expand(-1, -1, -1, query.shape[3], -1, -1).unbind(4)
            result = self._library.memory_efficient_attention_forward(
                query, key, value, mask, scale=spec.scale
            )
            out[tokens] = result[0].flatten(1)


def _load_cuda_12() -> None:
    """The library's wheels link to this runtime, and a PyTorch for CUDA 13 doesn't load it."""
    with suppress(PackageNotFoundError):
        runtime = distribution("nvidia-cuda-runtime-cu12")
        ctypes.CDLL(str(runtime.locate_file("nvidia/cuda_runtime/lib/libcudart.so.12")))


def _ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """End to end."""
    return np.arange(counts.sum()) + (firsts + counts - counts.cumsum()).repeat(counts)
