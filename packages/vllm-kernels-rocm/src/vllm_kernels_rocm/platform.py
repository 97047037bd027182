"""AMD Instinct GPUs. PyTorch's ROCm build drives them as "cuda", with HIP's graphs and RCCL."""

from functools import cached_property
from typing import ClassVar

import torch

from vllm_kernels_rocm.tuning import ARCHITECTURES, tuning_for
from vllm_kernels_triton.platform import GpuPlatform, gpu_card
from vllm_kernels_triton.tuning import Tuning


class RocmPlatform(GpuPlatform):
    attention_backends = ("triton_fnuz", *GpuPlatform.attention_backends)
    ray_devices: ClassVar = "GPU", "HIP_VISIBLE_DEVICES"
    cards = gpu_card("MI300X", 192, 5.3, 1307), gpu_card("MI210", 64, 1.6, 181, fp8=False)

    @classmethod
    def unavailable(cls) -> str | None:
        if torch.version.hip is None:
            return "this PyTorch was built without ROCm"
        if not torch.cuda.is_available():
            return "no AMD GPU and driver were found"
        if (architecture := cls.architecture()) not in ARCHITECTURES:
            return f"it needs one of {', '.join(ARCHITECTURES)}, and the GPU is {architecture}"
        return None

    @classmethod
    def architecture(cls) -> str:
        """Without the features that follow it, as in "gfx942:sramecc+:xnack-"."""
        return torch.cuda.get_device_properties().gcnArchName.partition(":")[0]

    @classmethod
    def describe(cls) -> dict[str, str]:
        return super().describe() | {"ROCm": f"{torch.version.hip}, {cls.architecture()}"}

    @property
    def fnuz(self) -> bool:
        """Whether the card's 8-bit floats are AMD's own kind."""
        return self.architecture() == "gfx942"

    @cached_property
    def tuning(self) -> Tuning:
        sms = torch.cuda.get_device_properties().multi_processor_count
        return tuning_for(self.architecture(), sms)
