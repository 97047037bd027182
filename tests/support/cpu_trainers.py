"""verl's and OpenRLHF's worker extensions, with the CPU in place of the GPU that they assume."""

from unittest import mock

import torch
from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension as VerlExtension

__all__ = ["OpenRlhfExtension", "VerlExtension"]


class VerlPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = mock.Mock(["synchronize", "empty_cache"])

    def is_ipc_supported(self):
        return False


set_platform(VerlPlatform())


class OpenRlhfExtension(WorkerWrap):
    def update_weight(self, *arguments):
        empty = torch.empty
        on_cpu = mock.patch("torch.empty", lambda *x, **y: empty(*x, **y | {"device": "cpu"}))
        with on_cpu, mock.patch("torch.cuda.current_stream"):
            super().update_weight(*arguments)
