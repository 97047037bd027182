"""Chooses the delta rule's kernels for a step's shape."""

import torch
import triton
from torch import Tensor

from vllm.api import DeltaRuleOp, DeltaRuleWeights, Platform, StateLayout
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


class TritonDeltaRule(TritonOp, DeltaRuleOp):
    """A step in which a few requests decode, or check draft tokens, is one launch."""

    capturable = True

    def refusal(self) -> str | None:
        known = self.key_dim in _DIMS and self.value_dim in _DIMS
        return None if known else f"it takes heads of the sizes {_DIMS}"

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._norm = TritonGatedNorm(**vars(self.norm()))
        self._norm.setup(platform)
        self._sizes = {
            "KEY_HEADS": self.key_heads,
            "HEADS": self.value_heads,
            "KEY_DIM": self.key_dim,
        }

    def __call__(
        self,
        qkv: Tensor,
        gate: Tensor,
        ba: Tensor,
        weights: DeltaRuleWeights,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        out = gate.new_empty(gate.shape)
        prompts = not (layout.shape.decode_only or layout.shape.verifying)
        lanes = request_lanes(layout)
        normed = not prompts and lanes <= _FEW_REQUESTS
        rows = self.value_dim if normed else min(_STEP_ROWS, self.value_dim)
        delta_steps[self.value_heads * self.value_dim // rows, lanes](
            qkv,
            gate,
            ba,
            *weights,
            state,
            layout.device_spans,
            layout.device_count,
            out,
            longest=_SHORT if prompts else len(qkv),
            QKV_STRIDE=qkv.stride(0),
            GATE_STRIDE=gate.stride(0),
            BA_STRIDE=ba.stride(0),
            VALUE_DIM=self.value_dim,
            EPS=self.eps,
            ROWS=rows,
            NORMED=normed,
            num_warps=warps_for(rows * self.key_dim, per_thread=64),
            **self._sizes,
            **self.tuning.launch,
        )
        if prompts:
            self._run_prompts(qkv, ba, weights, state, layout, out)
        return out if normed else self._norm(out, gate, weights.gains)

    def _run_prompts(
        self,
        qkv: Tensor,
        ba: Tensor,
        weights: DeltaRuleWeights,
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
            weights.A,
            weights.dt_bias,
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
