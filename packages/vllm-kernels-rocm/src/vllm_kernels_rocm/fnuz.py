"""FP8 on gfx942, whose hardware has `e4m3fnuz` where checkpoints and other cards have `e4m3fn`.

The same bits mean half as much in it, except that those of negative zero mean NaN. So with scales
doubled, every weight, activation and cached value rounds just as it does elsewhere.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm.api import AttentionSpec, AttentionWeights, Platform
from vllm_kernels_rocm.platform import RocmPlatform
from vllm_kernels_triton.attention import TritonAttention
from vllm_kernels_triton.quantized.linear import TritonQuantizedLinear, Weights

FNUZ = torch.float8_e4m3fnuz
_NEGATIVE_ZERO = 0x80


def halved(values: Tensor) -> Tensor:
    """From `e4m3fn` to `e4m3fnuz`, with no rounding."""
    bits = values.view(torch.uint8)
    return bits.masked_fill(bits == _NEGATIVE_ZERO, 0).view(FNUZ)


class FnuzLinear(TritonQuantizedLinear):
    """The experts' kernel packs and rounds through this one too."""

    priority = 20

    def refusal(self) -> str | None:
        return super().refusal() if self.scheme.element == "fp8" else "it is for FP8"

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self.act_quant = self.act_quant and self.act_quant._replace(dtype=FNUZ)
        self._has_scaled_mm = False

    def pack(self, stacks: dict[str, Tensor]) -> Weights:
        changed = {"weight": halved(stacks["weight"]), "scales": 2 * stacks["scales"]}
        return super().pack(stacks | changed)


class FnuzAttention(TritonAttention):
    options: ClassVar[tuple[str, ...]] = TritonAttention.options

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._doubled: dict[Tensor, Tensor] = {}  # By a layer's scales.

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        if not (isinstance(platform, RocmPlatform) and platform.fnuz):
            return "it needs gfx942"
        if spec.cache_dtype != torch.float8_e4m3fn:
            return "it is for an e4m3 cache"
        return super().refusal(spec, platform)

    def allocate(self, num_blocks: int) -> Tensor:
        return super().allocate(num_blocks).view(FNUZ)

    def read(self, cache: Tensor, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        key, value = super().read(cache, blocks, offsets)
        return 2 * key, 2 * value

    def forward(self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Any) -> Tensor:
        scales = weights.cache_scales
        assert scales is not None
        if scales not in self._doubled:
            self._doubled[scales] = 2 * scales
        weights = weights._replace(cache_scales=self._doubled[scales])
        return super().forward(qkv, weights, cache, plan)
