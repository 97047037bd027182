"""Launches `matmul.cu`."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from vllm_kernels_cuda.hopper.kernel import SHARED_BYTES, Kernel, kernel, tensor_map
from vllm_kernels_cuda.hopper.table import Tilings, TilingTable
from vllm_kernels_cuda.hopper.tiling import Shape, Tiling


class Product(NamedTuple):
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


class Products:
    """What one engine's linear layers share."""

    def __init__(self, device: torch.device) -> None:
        card = torch.cuda.get_device_properties(device)
        self.cores = cores = card.multi_processor_count
        self.table = TilingTable(card.name, cores)
        self.in_use: dict[Product, Tilings] = {}
        self._partials = torch.empty(cores * SHARED_BYTES, dtype=torch.uint8, device=device)
        self._counters = torch.zeros(cores, dtype=torch.int32, device=device)

    def tilings(self, product: Product) -> Tilings:
        if product not in self.in_use:
            self.in_use[product] = self.table.tilings(product.shape)
        return self.in_use[product]

    def compile(self, product: Product) -> None:
        """In the background, each kernel that it may need."""
        for tiling in filter(None, self.tilings(product).values()):
            product.kernel(tiling)

    def multiply(
        self,
        product: Product,
        tiling: Tiling,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scales: Scales = _UNSCALED,
    ) -> Tensor:
        tokens, shape, packing = len(x), product.shape, product.shape.packing
        out = x.new_empty(tokens, shape.rows // (1 + shape.gated), dtype=product.dtype)
        product.kernel(tiling).launch(
            tiling.grid(shape, tokens),
            tiling.threads(packing),
            tiling.shared_bytes(packing),
            [tensor_map(weight, tiling.rows // 2, packing.row_bytes), tensor_map(x, tiling.tokens)],
            [bias, out, self._partials, self._counters, *scales],
            [*out.shape, shape.steps, tiling.stages, cdiv(tokens, tiling.tokens)],
        )
        return out
