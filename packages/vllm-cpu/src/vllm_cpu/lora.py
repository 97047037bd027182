"""The kernel for LoRA adapters."""

from torch import Tensor

from vllm.api import LoraOp, LoraRouting, LoraWeights
from vllm_cpu import _native
from vllm_cpu.runtime import NativeOp


class CpuLora(NativeOp, LoraOp):
    capturable = True

    def __call__(
        self, x: Tensor, base: Tensor, weights: LoraWeights, routing: LoraRouting
    ) -> Tensor:
        self.runtime.run(
            _native.add_lora,
            base,
            x,
            weights.lora_a,
            weights.lora_b,
            weights.ranks,
            routing.order,
            routing.tiles,
            self.parts,
            self.lookup,
        )
        return self.activation(base) if self.activation else base
