"""Chooses the experts' kernels and tiles by the number of tokens, and launches them."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from vllm.api import ActivationOp, ExpertsOp, Platform
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.experts import direct, grouped
from vllm_kernels_triton.launch import TritonOp, warps_for
from vllm_kernels_triton.tuning import ExpertTiling

_DIRECT_BYTES = 2**16  # Of the weights for one output, which a program holds in its registers.


class Projection(NamedTuple):
    weight: Tensor  # [experts, outputs, inputs]
    bias: Tensor | None


class TritonExperts(TritonOp, ExpertsOp):
    capturable = True

    def refusal(self) -> str | None:
        if self.quantized:
            return "it takes plain weights"
        ours = isinstance(self.gate_up.activation, TritonActivation)
        return None if ours else "its activation is another kernel"

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._size, self._inner = self.down.out_features, self.down.in_features
        self._activation = self.gate_up.activation
        self._places = triton.next_power_of_2(self.top_k)
        self._widths = triton.next_power_of_2(self._size), triton.next_power_of_2(self._inner)
        halves = 1 + self._activation.gated
        self._per_output = halves * self._widths[0], self._places * self._widths[1]
        fits = max(self._per_output) * self.down.dtype.itemsize <= _DIRECT_BYTES
        few = int(self.tuning.direct_expert_load * self.experts / self.top_k)
        self._direct_tokens = max(1, few) if fits else 0

    def prepare(self, gate_up: dict[str, Tensor], down: dict[str, Tensor]) -> Any:
        """Also compiles each tiling that a step can reach."""
        weights = (
            Projection(gate_up["weight"], gate_up.get("bias")),
            Projection(down["weight"], down.get("bias")),
        )
        x = gate_up["weight"].new_zeros(1, self._size)
        ids = torch.full((1, self.top_k), -1, dtype=torch.int32, device=x.device)
        for tilings in self.tuning.experts.values():
            self._grouped(x, ids, *weights, tilings)
            if tilings == self._tilings(self.max_tokens):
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
        x, ids, topk_weights = x.contiguous(), ids.contiguous(), topk_weights.contiguous()
        if len(x) <= self._direct_tokens:
            out, addend = torch.empty_like(x), None if addend is None else addend.contiguous()
            self._direct(x, ids, topk_weights, weights, addend, out)
            return out
        gate_up, down = weights
        results = self._grouped(x, ids, gate_up, down, self._tilings(len(x)))
        return grouped.combine(results, ids, topk_weights, addend, self.tuning)

    def _direct(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Any,
        addend: Tensor | None,
        out: Tensor,
    ) -> None:
        tuning = self.tuning
        rows = [max(1, tuning.gemv_elements // each) for each in self._per_output]
        warps = [
            warps_for(count * each, tuning.gemv_thread_elements)
            for count, each in zip(rows, self._per_output, strict=True)
        ]
        inner = x.new_empty(ids.numel(), self._inner)
        direct.gate_up_gemv[triton.cdiv(self._inner, rows[0]), len(inner)](
            x,
            *weights[0],
            ids,
            inner,
            SIZE=self._size,
            INNER=self._inner,
            TOP_K=self.top_k,
            ROWS=rows[0],
            WIDTH=self._widths[0],
            ACTIVATION=self._activation.name,
            GATED=self._activation.gated,
            num_warps=warps[0],
            **tuning.launch,
        )
        direct.down_gemv[triton.cdiv(self._size, rows[1]), len(x)](
            inner,
            *weights[1],
            ids,
            topk_weights,
            addend,
            out,
            SIZE=self._size,
            INNER=self._inner,
            TOP_K=self.top_k,
            PLACES=self._places,
            ROWS=rows[1],
            WIDTH=self._widths[1],
            num_warps=warps[1],
            **tuning.launch,
        )

    def _tilings(self, tokens: int) -> tuple[ExpertTiling, ExpertTiling]:
        load = tokens * self.top_k / self.experts
        return next(tilings for most, tilings in self.tuning.experts.items() if load <= most)

    def _grouped(
        self,
        x: Tensor,
        ids: Tensor,
        gate_up: Projection,
        down: Projection,
        tilings: tuple[ExpertTiling, ExpertTiling],
    ) -> Tensor:
        """Each pair's result."""
        lists, counts = grouped.list_pairs(ids, self.experts, self.tuning)
        inner = self._multiply(x, gate_up, lists, counts, self.top_k, self._activation, tilings[0])
        return self._multiply(inner, down, lists, counts, 1, None, tilings[1])

    def _multiply(
        self,
        x: Tensor,
        projection: Projection,
        lists: Tensor,
        counts: Tensor,
        sharing: int,
        activation: ActivationOp | None,
        tiling: ExpertTiling,
    ) -> Tensor:
        (experts, height, inputs), pairs = projection.weight.shape, len(x) * sharing
        name, gated = (activation.name, activation.gated) if activation else ("", False)
        out = x.new_empty(pairs, height // (1 + gated))
        pair_tiles = (pairs + min(experts, pairs) * (tiling.pairs - 1)) // tiling.pairs
        block_k = max(
            16, min(tiling.block_k * 2 // x.dtype.itemsize, triton.next_power_of_2(inputs))
        )
        grouped.grouped_gemm[(pair_tiles * triton.cdiv(height, tiling.rows),)](
            x,
            *projection,
            lists,
            counts,
            out,
            tokens=lists.shape[1],
            EXPERTS=experts,
            EXPERTS_WIDTH=triton.next_power_of_2(experts),
            INPUTS=inputs,
            OUTPUTS=out.shape[1],
            SHARING=sharing,
            ACTIVATION=name,
            GATED=gated,
            PAIRS=tiling.pairs,
            ROWS=tiling.rows,
            BLOCK_K=block_k,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self.tuning.launch,
        )
        return out
