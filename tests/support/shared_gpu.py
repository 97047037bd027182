"""A platform whose ranks all use the one GPU. NCCL refuses that, so Gloo stands in for it."""

import os

from vllm_kernels_cuda.platform import CudaPlatform


class SharedGpu(CudaPlatform):
    priority, collectives = 0, "gloo"

    @classmethod
    def device_count(cls):
        return 2

    @classmethod
    def for_rank(cls, index, count):
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        return cls()

    def group(self, handle, config):
        group = super().group(handle, config)
        group.capturable = not group.refusals  # Gloo's calls can't be in a graph.
        return group
