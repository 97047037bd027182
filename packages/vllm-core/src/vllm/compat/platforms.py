"""Upstream's `current_platform`: the one that an engine would choose now."""

from functools import partial
from typing import Any

import torch

from vllm.plugins.choice import choose_platform
from vllm.plugins.kinds import PLATFORMS


class CurrentPlatform:
    @property
    def device_name(self) -> str:
        return choose_platform(None)

    @property
    def device_type(self) -> str:
        """As PyTorch calls it."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator.type if accelerator else "cpu"

    @property
    def dist_backend(self) -> str:
        return PLATFORMS.load(self.device_name).collectives

    def device_count(self) -> int:
        return PLATFORMS.load(self.device_name).device_count()

    def get_device_name(self, device_id: int = 0) -> str:
        described = PLATFORMS.load(self.device_name).describe()
        return next(iter(described.values()), self.device_name)

    def is_cuda_alike(self) -> bool:
        return self.device_type == "cuda"

    def __getattr__(self, name: str) -> Any:
        """`is_cpu`, `is_rocm` and the like."""
        if name not in {f"is_{each}" for each in ("cpu", "cuda", "rocm", "tpu", "xpu", "neuron")}:
            raise AttributeError(f"current_platform has no attribute {name!r}")
        return partial(self.device_name.__eq__, name.removeprefix("is_"))


current_platform = CurrentPlatform()
