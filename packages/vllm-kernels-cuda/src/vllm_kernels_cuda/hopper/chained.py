"""Ops that differ from Triton's only on one token, where they are links in a chain."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from vllm.api import ExpertsOp, Platform
from vllm_kernels_cuda.hopper.chain_links import Choice, Matrix
from vllm_kernels_cuda.hopper.kernel import TYPES
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_triton.experts import TritonRoute
from vllm_kernels_triton.gates import TritonSigmoidGate
from vllm_kernels_triton.multiply import TritonMultiply
from vllm_kernels_triton.norm import TritonNorm


class HopperNorm(TritonNorm):
    priority = 20

    def refusal(self) -> str | None:
        return "it takes RMSNorm in 16 bits" if self.centered or self.dtype not in TYPES else None

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, CudaPlatform)
        self._chains = platform.chains

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        chained = (
            bias is None
            and x.shape[-1] == self.size
            and self._chains.norm(x, residual, weight, self.eps)
        )
        return chained or super().__call__(x, residual, weight, bias)


class HopperSigmoidGate(TritonSigmoidGate):
    priority = 20

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._chains = cast(CudaPlatform, platform).chains

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        chained = self._chains.sigmoid_gate(x, gate) if gate.numel() == 1 else None
        return super().__call__(x, gate) if chained is None else chained


class HopperMultiply(TritonMultiply):
    priority = 20

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._chains = cast(CudaPlatform, platform).chains

    def __call__(self, x: Tensor, factors: Tensor, index: Tensor | None = None) -> Tensor:
        chained = self._chains.scale(x, factors) if index is None and factors.numel() == 1 else None
        return super().__call__(x, factors, index) if chained is None else chained


class HopperRoute(TritonRoute):
    priority = 20

    def refusal(self) -> str | None:
        return None if self.dtype in TYPES else "it takes 16-bit types"

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._chains = cast(CudaPlatform, platform).chains
        self._chained = self._chains.admit_router(self.size, self.routing, self.dtype)

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        count: Tensor | None,
        logit_bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if not (self._chained and self._chains.takes(x)):
            return super().__call__(x, weight, bias, count, logit_bias, scales)
        ids = x.new_empty(1, self.routing.top_k, dtype=torch.int32)  # One token is never padding.
        topk_weights = torch.empty_like(ids, dtype=torch.float32)
        self._chains.route(x, weight, Choice(bias, logit_bias, scales, ids, topk_weights))
        return ids, topk_weights


class ChainedExperts:
    """Runs an op's one token in its router's chain. `matrix` reads either matmul's weights."""

    def __init__(
        self, op: ExpertsOp, platform: Platform, bits: int, matrix: Callable[[Any], Matrix]
    ) -> None:
        self._op, self._matrix, self._chains = op, matrix, cast(CudaPlatform, platform).chains
        self._admitted = self._chains.admit_experts(op, bits)

    def __call__(
        self, x: Tensor, ids: Tensor, topk_weights: Tensor, weights: Any, addend: Tensor | None
    ) -> Tensor | None:
        if not (self._admitted and len(x) == 1):
            return None
        matrices = self._matrix(weights[0]), self._matrix(weights[1])
        return self._chains.experts(self._op, x, (ids, topk_weights), matrices, addend)
