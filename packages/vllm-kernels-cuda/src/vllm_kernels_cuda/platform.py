"""NVIDIA GPUs."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from vllm.api import CacheConfig, EngineConfig, Group, wants_batch_invariance
from vllm_kernels_cuda.tuning import tuning_for
from vllm_kernels_triton.platform import GpuPlatform, gpu_card
from vllm_kernels_triton.tuning import Tuning
from vllm_kernels_triton.variance import variant_op

if TYPE_CHECKING:
    from vllm_kernels_cuda.hopper.chain import Chains
    from vllm_kernels_cuda.hopper.matmul import Matmuls

_MIN_CAPABILITY = 8, 0


class CudaPlatform(GpuPlatform):
    attention_backends: Sequence[str] = ("hopper", "hopper_mla", *GpuPlatform.attention_backends)
    cards = (
        gpu_card("B200", 178.3, 7.7, 2250),
        gpu_card("B300", 267.7, 7.7, 2250),
        gpu_card("H100", 79.2, 3.35, 989),
        gpu_card("H200", 139.8, 4.8, 989),
        gpu_card("A100-80GB", 79.2, 2.04, 312, fp8=False),
        gpu_card("A100-40GB", 39.4, 1.56, 312, fp8=False),
        gpu_card("A10", 22.0, 0.6, 125, fp8=False),
        gpu_card("L40S", 44.4, 0.864, 362),
        gpu_card("L4", 22.0, 0.3, 121),
        gpu_card("RTX-PRO-6000", 95.0, 1.79, 503),
        gpu_card("RTX-5090", 31.4, 1.79, 209),
        gpu_card("RTX-4090", 23.5, 1.01, 165),
        gpu_card("RTX-3090", 23.5, 0.936, 71, fp8=False),
    )
    batch_invariant = True  # On Hopper. Another card is refused for lack of an attention backend.

    def __init__(self) -> None:
        super().__init__()
        if wants_batch_invariance():
            self.attention_backends = ("hopper_invariant",)

    @classmethod
    def unavailable(cls) -> str | None:
        if torch.version.cuda is None:
            return "this PyTorch was built without CUDA"
        if not torch.cuda.is_available():
            return "no NVIDIA GPU and driver were found"
        if (capability := torch.cuda.get_device_capability()) < _MIN_CAPABILITY:
            return "it needs compute capability 8.0, and the GPU has {}.{}".format(*capability)
        return None

    @classmethod
    def describe(cls) -> dict[str, str]:
        return super().describe() | {"CUDA": str(torch.version.cuda)}

    @cached_property
    def is_hopper(self) -> bool:
        return torch.cuda.get_device_capability() == (9, 0)

    @cached_property
    def matmuls(self) -> "Matmuls":
        from vllm_kernels_cuda.hopper.matmul import Matmuls

        return Matmuls(self.device)

    @cached_property
    def chains(self) -> "Chains":
        from vllm_kernels_cuda.hopper.chain import Chains

        return Chains(self.device)

    def group(self, handle: Any, config: EngineConfig) -> Group:
        from vllm_kernels_cuda.collectives import SymmetricGroup

        return SymmetricGroup(handle, self.device, config)

    def cache_budget(self, config: CacheConfig, run_largest_step: Callable[[], None]) -> int:
        budget = super().cache_budget(config, run_largest_step)
        if self.is_hopper:
            from vllm_kernels_cuda.hopper.kernel import finish_compiling

            finish_compiling()
        return budget

    def batch_variance(self, step: Callable[[], torch.Tensor]) -> str | None:
        return variant_op(step)

    def drop_graphs(self) -> bool:
        if "chains" in vars(self):
            self.chains._open = None  # It holds tensors of the last graph.
        return super().drop_graphs()

    def tune(self) -> str:
        if not self.is_hopper:
            return super().tune()
        from vllm_kernels_cuda.hopper.tune import tune

        return tune(self)

    def close(self) -> None:
        vars(self).pop("matmuls", None)
        vars(self).pop("chains", None)
        super().close()

    @cached_property
    def tuning(self) -> Tuning:
        card = torch.cuda.get_device_properties()
        return tuning_for((card.major, card.minor), card.multi_processor_count)
