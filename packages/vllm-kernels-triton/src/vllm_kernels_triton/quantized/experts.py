"""A mixture of experts with quantized weights."""

from typing import Any, cast

import torch
import triton
from torch import Tensor

from vllm.api import ActivationOp, ExpertsOp, Platform
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.experts import grouped
from vllm_kernels_triton.gemv import MAX_INPUTS
from vllm_kernels_triton.launch import TritonOp
from vllm_kernels_triton.quantized.e2m1_gemv import Combination, can_combine, e2m1_gemv
from vllm_kernels_triton.quantized.linear import TritonQuantizedLinear, Weights, activation_args
from vllm_kernels_triton.quantized.matmul import quantized_grouped_gemm
from vllm_kernels_triton.quantized.tiling import shaped

# By the most tokens that the mean expert gets: a tile's rows and pairs.
_TILES = {12: (128, 16), 96: (128, 64), float("inf"): (128, 128)}
# The tallest tile reads the activations half as often, which the L2 cache would otherwise limit.
_FP4_TILES = {10: (64, 16), 24: (128, 32), 96: (128, 64), float("inf"): (256, 128)}
_TALL_TILE_BYTES = 80 * 1024  # Of shared memory.


class TritonQuantizedExperts(TritonOp, ExpertsOp):
    priority = 5  # Behind the one for plain weights.
    capturable = True

    def refusal(self) -> str | None:
        linears = self.gate_up.linear, self.down
        ours = all(isinstance(op, TritonQuantizedLinear) for op in linears)
        if ours and isinstance(self.gate_up.activation, TritonActivation):
            return None
        return "its parts are other kernels"

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._gate_up_op = cast(TritonQuantizedLinear, self.gate_up.linear)
        self._down_op = cast(TritonQuantizedLinear, self.down)
        self._fp4 = self._gate_up_op.scheme.element == self._down_op.scheme.element == "fp4"
        is_tall = self._fp4 and self.tuning.shared_bytes >= _TALL_TILE_BYTES
        self._tiles = _FP4_TILES if is_tall else _TILES
        self._has_gemv = max(self.down.in_features, self.down.out_features) <= MAX_INPUTS
        self._combines = self._fp4 and can_combine(self.down.in_features, self.top_k)

    def prepare(self, gate_up: dict[str, Tensor], down: dict[str, Tensor]) -> Any:
        """Also compiles each tiling that a step can reach."""
        weights = self._gate_up_op.pack(gate_up), self._down_op.pack(down)
        x = torch.zeros(1, self.down.out_features, dtype=self.down.dtype, device=self.device)
        ids = torch.full((1, self.top_k), -1, dtype=torch.int32, device=self.device)
        for tile in self._tile(1), *self._tiles.values():
            if tile or not self._combines:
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
        x, ids, tile = x.contiguous(), ids.contiguous(), self._tile(len(x))
        if self._combines and not tile:
            addend = None if addend is None else addend.contiguous()
            return self._combined(x, ids, weights, Combination(topk_weights.contiguous(), addend))
        results = self._each_pair(x, ids, weights, tile)
        return grouped.combine(results, ids, topk_weights, addend, self.tuning)

    def _combined(self, x: Tensor, ids: Tensor, weights: Any, combination: Combination) -> Tensor:
        """Two GEMVs, of which the second also adds up each token's pairs."""
        inner = self._multiply(self._gate_up_op, x, ids, weights[0], self.gate_up.activation)
        fmt, down, out = self._down_op.fmt, weights[1], torch.empty_like(x)
        return e2m1_gemv(
            inner, fmt, down.packed, down.bias, ids, out, "", False, self.tuning, combination
        )

    def _tile(self, tokens: int) -> tuple[int, int] | None:
        """None if pairs so seldom share an expert that each reads its own weights."""
        load = tokens * self.top_k / self.experts
        if tokens == 1 or load <= self.tuning.direct_expert_load:
            return None if self._has_gemv else min(self._tiles.values())
        return next(tile for most, tile in self._tiles.items() if load <= most)

    def _each_pair(
        self, x: Tensor, ids: Tensor, weights: Any, tile: tuple[int, int] | None
    ) -> Tensor:
        listing = grouped.list_pairs(ids, self.experts, self.tuning) if tile else None
        activation = self.gate_up.activation
        inner = self._multiply(self._gate_up_op, x, ids, weights[0], activation, tile, listing)
        return self._multiply(self._down_op, inner, ids, weights[1], None, tile, listing)

    def _multiply(
        self,
        op: TritonQuantizedLinear,
        x: Tensor,
        ids: Tensor,
        weights: Weights,
        activation: ActivationOp | None,
        tile: tuple[int, int] | None = None,
        listing: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        (name, gated), tuning = activation_args(activation), self.tuning
        x, packed, bias = op.reordered(x, weights.order, ids), weights.packed, weights.bias
        out = x.new_empty(ids.numel(), op.out_features // (1 + gated))
        if not (tile and listing):
            return op.gemv(x, op.fmt, packed, bias, ids, out, name, gated, tuning)
        rows, pairs, _, warps, stages = shaped(op.fmt, *tile, 1, tuning.shared_bytes)
        # The mean expert gets a program for each tile of its pairs, so that no busy one runs long.
        spread = [triton.cdiv(len(out), self.experts * pairs)] if self._fp4 else []
        quantized_grouped_gemm[triton.cdiv(op.out_features, rows), *spread, self.experts](
            *op.input_arguments(x),
            tuple(packed),
            bias,
            *listing,
            out,
            count=len(ids),
            inputs=op.in_features,
            outputs=out.shape[1],
            FMT=op.fmt,
            ROWS=rows,
            PAIRS=pairs,
            SHARING=len(out) // len(x),
            ACTIVATION=name,
            GATED=gated,
            SPREAD=self._fp4,
            num_warps=warps,
            num_stages=min(stages, 4),
            **tuning.launch,
        )
        return out
