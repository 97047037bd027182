"""One token's RMSNorm, as a link in a chain."""

from torch import Tensor

from vllm.api import Platform
from vllm_kernels_cuda.hopper.kernel import TYPES
from vllm_kernels_cuda.platform import CudaPlatform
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
