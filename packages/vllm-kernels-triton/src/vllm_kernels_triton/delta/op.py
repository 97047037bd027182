"""Chooses the delta rule's kernels for a step's shape."""

import torch
import triton
from torch import Tensor

from vllm.api import DeltaRuleOp, DeltaRuleWeights, DeltaScanOp, Platform, StateLayout
from vllm_kernels_triton.delta.chunks import solve_chunks, walk_chunks
from vllm_kernels_triton.delta.steps import delta_steps
from vllm_kernels_triton.gates import TritonGatedNorm
from vllm_kernels_triton.launch import TritonOp, warps_for
from vllm_kernels_triton.state import request_lanes

_DIMS = 16, 32, 64, 128
_SHORT = 8  # Beside prompts, requests of up to this many tokens go one token at a time.
_PROMPT_LANES = 8  # Prompts that are walked at once.
_ROWS = 64  # Of a state, for one program. Hopper's matmuls take no fewer.
_STEP_ROWS = 16  # With many requests, programs of one warp keep the memory busier.
_FEW_REQUESTS = 8
_AMD_ROWS = 16  # With more, registers spill.
_NO_WEIGHTS = None, None, None


class _Recurrence(TritonOp):
    """A step in which a few requests decode, or check draft tokens, is one launch."""

    capturable = True
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype

    def refusal(self) -> str | None:
        known = self.key_dim in _DIMS and self.value_dim in _DIMS
        return None if known else f"it takes heads of the sizes {_DIMS}"

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._sizes = {
            "KEY_HEADS": self.key_heads,
            "HEADS": self.value_heads,
            "KEY_DIM": self.key_dim,
        }

    def _run(
        self,
        qkv: Tensor,
        ba: Tensor,
        weights: DeltaRuleWeights | None,
        state: Tensor,
        layout: StateLayout,
        gate: Tensor | None = None,
        eps: float = 0,
    ) -> Tensor:
        """With a `gate`, the step has no prompts, and the result is normed and gated."""
        out = qkv.new_empty(len(qkv), self.value_heads * self.value_dim)
        prompts = _has_prompts(layout)
        rows = min(_STEP_ROWS, self.value_dim) if gate is None else self.value_dim
        delta_steps[self.value_heads * self.value_dim // rows, request_lanes(layout)](
            qkv,
            gate,
            ba,
            *weights or _NO_WEIGHTS,
            state,
            layout.device_spans,
            layout.device_count,
            out,
            longest=_SHORT if prompts else len(qkv),
            QKV_STRIDE=qkv.stride(0),
            GATE_STRIDE=0 if gate is None else gate.stride(0),
            BA_STRIDE=ba.stride(0),
            VALUE_DIM=self.value_dim,
            EPS=eps,
            ROWS=rows,
            NORMED=gate is not None,
            num_warps=warps_for(rows * self.key_dim, per_thread=64),
            **self._sizes,
            **self.tuning.launch,
        )
        if prompts:
            self._run_prompts(qkv, ba, weights, state, layout, out)
        return out

    def _run_prompts(
        self,
        qkv: Tensor,
        ba: Tensor,
        weights: DeltaRuleWeights | None,
        state: Tensor,
        layout: StateLayout,
        out: Tensor,
    ) -> None:
        tokens, heads = len(qkv), self.value_heads
        rows = min(_ROWS if self.tuning.ptx else _AMD_ROWS, self.value_dim)
        chunk = 128 // self.dtype.itemsize
        matrices = qkv.new_empty(tokens, heads, 2, chunk)
        factors = qkv.new_empty(heads, 4, tokens, dtype=torch.float32)
        spans, lanes = (layout.device_spans, layout.device_count), min(tokens, _PROMPT_LANES)
        common = {"QKV_STRIDE": qkv.stride(0), "SHORT": _SHORT, "CHUNK": chunk}
        common |= self._sizes | self.tuning.launch
        solve_chunks[self.key_heads, triton.cdiv(tokens, chunk) + lanes](
            qkv,
            ba,
            *(weights or _NO_WEIGHTS)[:2],
            *spans,
            matrices,
            factors,
            pitch=tokens,
            BA_STRIDE=ba.stride(0),
            num_stages=1,
            **common,
        )
        stage = chunk * (2 * self.key_dim + rows + 2 * chunk) * self.dtype.itemsize
        walk_chunks[heads * self.value_dim // rows, lanes](
            qkv,
            matrices,
            factors,
            state,
            *spans,
            out,
            pitch=tokens,
            VALUE_DIM=self.value_dim,
            ROWS=rows,
            STAGES=max(1, min(3, self.tuning.shared_bytes // stage)),
            **common,
        )


class TritonDeltaRule(_Recurrence, DeltaRuleOp):
    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._norm = TritonGatedNorm(**vars(self.norm()))
        self._norm.setup(platform)

    def __call__(
        self,
        qkv: Tensor,
        gate: Tensor,
        ba: Tensor,
        weights: DeltaRuleWeights,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        if _has_prompts(layout) or request_lanes(layout) > _FEW_REQUESTS:
            return self._norm(self._run(qkv, ba, weights, state, layout), gate, weights.gains)
        return self._run(qkv, ba, weights, state, layout, gate, self.eps)


class TritonDeltaScan(_Recurrence, DeltaScanOp):
    def __call__(self, qkv: Tensor, rates: Tensor, state: Tensor, layout: StateLayout) -> Tensor:
        return self._run(qkv, rates, None, state, layout)


def _has_prompts(layout: StateLayout) -> bool:
    return not (layout.shape.decode_only or layout.shape.verifying)
