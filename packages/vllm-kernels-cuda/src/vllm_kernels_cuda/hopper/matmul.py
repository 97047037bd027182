"""Launches `matmul.cu`, the split-K matmul for few tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from vllm_kernels_cuda.hopper.kernel import SHARED_BYTES, Kernel, kernel, tensor_map
from vllm_kernels_cuda.hopper.table import Tilings, TilingTable
from vllm_kernels_cuda.hopper.tiling import Shape, Tiling


class MatmulSpec(NamedTuple):
    """What a layer asks for."""

    shape: Shape
    activation: str
    dtype: torch.dtype

    def kernel(self, tiling: Tiling) -> Kernel:
        packing = self.shape.packing
        return kernel(
            "matmul",
            self.dtype,
            (tiling.tokens, tiling.tokens // 2),
            ROWS=tiling.rows,
            TOKENS=tiling.tokens,
            SPLITS=tiling.splits,
            CLUSTER=tiling.cluster,
            THREADS=tiling.threads(packing),
            GATED=int(self.shape.gated),
            ACTIVATION=self.activation or "none",
            BITS=packing.bits,
            GROUP=packing.group,
            OFFSETS=int(packing.offsets),
        )


class Scales(NamedTuple):
    """Those that the packing has."""

    weights: Tensor | None = None
    offsets: Tensor | None = None
    tokens: Tensor | None = None


_UNSCALED = Scales()


class Matmuls:
    """What one engine's linear layers share."""

    def __init__(self, device: torch.device) -> None:
        card = torch.cuda.get_device_properties(device)
        self.sms = sms = card.multi_processor_count
        self.table = TilingTable(card.name, sms)
        self.in_use: dict[MatmulSpec, Tilings] = {}
        self.unsplit: dict[object, Any] = {}  # Those for batch invariance.
        self._partials = torch.empty(sms * SHARED_BYTES, dtype=torch.uint8, device=device)
        self._counters = torch.zeros(sms, dtype=torch.int32, device=device)

    def tilings(self, matmul: MatmulSpec) -> Tilings:
        if matmul not in self.in_use:
            self.in_use[matmul] = self.table.tilings(matmul.shape)
        return self.in_use[matmul]

    def compile(self, matmul: MatmulSpec) -> None:
        """In the background, each kernel that it may need."""
        for tiling in filter(None, self.tilings(matmul).values()):
            matmul.kernel(tiling)

    def multiply(
        self,
        matmul: MatmulSpec,
        tiling: Tiling,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scales: Scales = _UNSCALED,
    ) -> Tensor:
        tokens, shape, packing = len(x), matmul.shape, matmul.shape.packing
        out = x.new_empty(tokens, shape.rows // (1 + shape.gated), dtype=matmul.dtype)
        matmul.kernel(tiling).launch(
            grid=tiling.grid(shape, tokens),
            threads=tiling.threads(packing),
            shared=tiling.shared_bytes(packing),
            maps=[
                tensor_map(weight, tiling.rows // 2, packing.row_bytes),
                tensor_map(x, tiling.tokens),
            ],
            tensors=[bias, out, self._partials, self._counters, *scales],
            ints=[*out.shape, shape.steps, tiling.stages, cdiv(tokens, tiling.tokens)],
        )
        return out
