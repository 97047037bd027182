"""Kernels for a mixture of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm.api import ExpertsOp, RouteOp
from vllm_cpu import _native
from vllm_cpu.dense import CpuActivatedLinear, CpuLinear
from vllm_cpu.runtime import NativeOp


class CpuRoute(NativeOp, RouteOp):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        count: Tensor | None,
        logit_bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if logit_bias is not None or scales is not None:
            return super().__call__(x, weight, bias, count, logit_bias, scales)
        routing = self.routing
        shape = x.shape[0], routing.top_k
        ids, topk_weights = (
            self.runtime.empty(shape, dtype) for dtype in (torch.int32, torch.float32)
        )
        self.runtime.run(
            _native.route,
            ids,
            topk_weights,
            x.contiguous(),
            weight,
            bias,
            count,
            routing.sigmoid,
            routing.normalize,
            routing.scale,
            routing.groups,
            routing.top_groups,
            routing.group_leaders,
        )
        return ids, topk_weights


class CpuExperts(NativeOp, ExpertsOp):
    capturable = True

    def refusal(self) -> str | None:
        ours = isinstance(self.gate_up, CpuActivatedLinear) and isinstance(self.down, CpuLinear)
        biased = self.gate_up.linear.bias or self.down.bias or not self.gate_up.activation.gated
        return None if ours and not biased else "its matmuls are other kernels, or have biases"

    def prepare(self, gate_up: dict[str, Tensor], down: dict[str, Tensor]) -> Any:
        assert isinstance(self.gate_up.linear, CpuLinear) and isinstance(self.down, CpuLinear)
        return *self.gate_up.linear.pack(gate_up, True), *self.down.pack(down, False)

    def unpacker(self, weights: Any) -> Callable[[], list[dict[str, Tensor]]] | None:
        gate_up, down = self.gate_up.linear, self.down
        assert isinstance(gate_up, CpuLinear) and isinstance(down, CpuLinear)
        if not self.plain:
            return None
        gate_up_panels, _, _, down_panels, _, _ = weights
        return lambda: [
            {"weight": gate_up.unpack(gate_up_panels, gated=True)},
            {"weight": down.unpack(down_panels, gated=False)},
        ]

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Any,
        addend: Tensor | None = None,
    ) -> Tensor:
        out = self.runtime.empty(x.shape, self.down.dtype)
        self.runtime.run(
            _native.run_experts,
            out,
            x.contiguous(),
            ids,
            topk_weights,
            addend,
            *weights,
            self.down.in_features,
            _native.Activation[self.gate_up.activation.name],
        )
        return out
