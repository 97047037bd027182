"""Launches `gemm.cu`, the persistent grouped GEMM for many tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from vllm_kernels_cuda.hopper.kernel import BLOCK_BYTES, Kernel, kernel, tensor_map
from vllm_kernels_cuda.hopper.tiling import Packing
from vllm_kernels_triton.activation_quant import ActivationQuant

TILE_TOKENS, _TILE_ROWS = 128, 256
EXPERT_ALIGNMENT = 16  # Each expert's tokens start at a multiple of this.
BLOCK_FP8_QUANT = ActivationQuant(torch.float8_e4m3fn, 128)


class Operand(NamedTuple):
    values: Tensor
    scales: Tensor | None = None  # Of FP8.


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """What the kernel is compiled for. It takes any sizes that are multiples of 16 bytes."""

    dtype: torch.dtype
    sms: int
    packing: Packing = Packing()  # noqa: RUF009
    activation: str = ""
    gated: bool = False
    bias: bool = False
    expert_biases: bool = False  # Each expert has a bias of its own.
    gathers: bool = False  # Tokens are listed rows of the input, which has whole steps.
    quantizes: bool = False  # A gated result also gets an FP8 copy, by `BLOCK_FP8_QUANT`.
    stores: bool = True  # If not, only that copy is written.

    def kernel(self) -> Kernel:
        return kernel(
            "gemm",
            self.dtype,
            (128, 256),
            BITS=self.packing.bits,
            GROUP=self.packing.group,
            ACTIVATION=self.activation or "none",
            GATED=int(self.gated),
            BIAS=2 if self.expert_biases else int(self.bias),
            GATHERS=int(self.gathers),
            QUANTIZES=int(self.quantizes),
            STORES=int(self.stores),
        )

    def utilization(self, tokens: int, rows: int) -> float:
        """The share of the SMs' time that a linear layer's tiles fill."""
        waves = cdiv(cdiv(tokens, TILE_TOKENS) * cdiv(rows, _TILE_ROWS), self.sms)
        return tokens * rows / (waves * self.sms * TILE_TOKENS * _TILE_ROWS)

    def beats_cublas(self, tokens: int, rows: int) -> bool:
        """Whether fusing the activation makes up for the tiles' gaps, which cuBLAS avoids."""
        return self.utilization(tokens, rows) >= 0.93

    def linear(self, x: Operand, weight: Operand, bias: Tensor | None = None) -> Tensor:
        shape = len(x.values), len(weight.values) // (1 + self.gated)
        return self.multiply(x, weight, x.values.new_empty(shape, dtype=self.dtype), bias=bias)

    def multiply(
        self,
        x: Operand,
        weight: Operand,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        counts: Tensor | None = None,
        sources: Tensor | None = None,
    ) -> Tensor:
        """`weight` has the rows of all experts, end to end, and `counts` each one's tokens."""
        quantized, quantized_scales = (
            BLOCK_FP8_QUANT.attach(out) if self.quantizes else (None, None)
        )
        self.kernel().launch(
            (self.sms // 2 * 2, 1, 1),
            threads=384,
            shared=BLOCK_BYTES,
            maps=[
                tensor_map(weight.values, _TILE_ROWS // 2),
                tensor_map(x.values, TILE_TOKENS),
                tensor_map(out, EXPERT_ALIGNMENT),
            ],
            tensors=[
                x.values,
                sources,
                counts,
                bias,
                weight.scales,
                x.scales,
                quantized,
                quantized_scales,
            ],
            ints=[
                len(out),
                1 if counts is None else len(counts),
                out.shape[1],
                cdiv(x.values.shape[1], self.packing.block_k),
                0 if x.scales is None else x.scales.stride(1),
                0 if quantized_scales is None else quantized_scales.stride(1),
            ],
        )
        return out
