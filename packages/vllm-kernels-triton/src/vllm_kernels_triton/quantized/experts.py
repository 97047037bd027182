"""A mixture of experts with quantized weights."""

from typing import Any, cast

import torch
import triton
from torch import Tensor

from vllm.api import ExpertsOp
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.experts import grouped
from vllm_kernels_triton.gemv import MAX_INPUTS
from vllm_kernels_triton.launch import TritonOp
from vllm_kernels_triton.quantized.gemv import quantized_gemv
from vllm_kernels_triton.quantized.linear import TritonQuantizedLinear, Weights
from vllm_kernels_triton.quantized.matmul import quantized_grouped_gemm
from vllm_kernels_triton.quantized.tiling import shaped

# By the most tokens that the mean expert gets: a tile's rows and pairs.
_TILES = {12: (64, 16), 96: (128, 64), float("inf"): (128, 128)}


class TritonQuantizedExperts(TritonOp, ExpertsOp):
    priority = 5  # Behind the one for plain weights.
    capturable = True

    def refusal(self) -> str | None:
        linears = self.gate_up.linear, self.down
        ours = all(isinstance(op, TritonQuantizedLinear) and not op.bias for op in linears)
        if ours and isinstance(self.gate_up.activation, TritonActivation):
            return None
        return "its parts are other kernels, or have biases"

    def prepare(self, gate_up: dict[str, Tensor], down: dict[str, Tensor]) -> Any:
        """Also compiles each tiling that a step can reach."""
        self._gate_up_op = cast(TritonQuantizedLinear, self.gate_up.linear)
        self._down_op = cast(TritonQuantizedLinear, self.down)
        weights = self._gate_up_op.pack(gate_up), self._down_op.pack(down)
        x = torch.zeros(1, self.down.out_features, dtype=self.down.dtype, device=self.device)
        ids = torch.full((1, self.top_k), -1, dtype=torch.int32, device=self.device)
        for tile in None, *_TILES.values():
            self._each_pair(x, ids, weights, tile)
            if tile == self._tile(self.max_tokens):
                break
        return weights

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Any,
        addend: Tensor | None = None,
    ) -> Tensor:
        ids = ids.contiguous()
        results = self._each_pair(x.contiguous(), ids, weights, self._tile(len(x)))
        return grouped.combine(results, ids, topk_weights, addend, self.tuning)

    def _tile(self, tokens: int) -> tuple[int, int] | None:
        """None if pairs so seldom share an expert that each reads its own weights."""
        load = tokens * self.top_k / self.experts
        if tokens == 1 or load <= self.tuning.direct_expert_load:
            return None
        return next(tile for most, tile in _TILES.items() if load <= most)

    def _each_pair(
        self, x: Tensor, ids: Tensor, weights: Any, tile: tuple[int, int] | None
    ) -> Tensor:
        if max(self.down.in_features, self.down.out_features) > MAX_INPUTS:
            tile = tile or min(_TILES.values())
        listing = grouped.list_pairs(ids, self.experts, self.tuning) if tile else None
        activation = self.gate_up.activation.name
        inner = self._multiply(self._gate_up_op, x, ids, weights[0], activation, tile, listing)
        return self._multiply(self._down_op, inner, ids, weights[1], "", tile, listing)

    def _multiply(
        self,
        op: TritonQuantizedLinear,
        x: Tensor,
        ids: Tensor,
        weights: Weights,
        activation: str,
        tile: tuple[int, int] | None,
        listing: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        x, gated, tuning = op.reordered(x, weights.order, ids), bool(activation), self.tuning
        out = x.new_empty(ids.numel(), op.out_features // (1 + gated))
        if not (tile and listing):
            packed = weights.packed
            return quantized_gemv(x, op.fmt, packed, None, ids, out, activation, gated, tuning)
        rows, pairs, _, warps, stages = shaped(op.fmt, *tile, 1, tuning.shared_bytes)
        quantized_grouped_gemm[triton.cdiv(op.out_features, rows), self.experts](
            *op.input_arguments(x),
            tuple(weights.packed),
            *listing,
            out,
            count=len(ids),
            inputs=op.in_features,
            outputs=out.shape[1],
            FMT=op.fmt,
            ROWS=rows,
            PAIRS=pairs,
            SHARING=len(out) // len(x),
            ACTIVATION=activation,
            num_warps=warps,
            num_stages=min(stages, 4),
            **tuning.launch,
        )
        return out
