"""Dynamic quantization of activations to FP8 or int8, per token or per group, for W8A8 matmuls.

A kernel whose result such a matmul may read also makes the 8-bit copy, which then travels with
the result. So a layer's result must not be changed in place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kernels_triton.activation import activate, multiplier
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait, warps_for
from vllm_kernels_triton.tuning import Tuning


class ActivationQuant(NamedTuple):
    dtype: torch.dtype
    group: int  # Features that share a scale, or 0 for all of a token's.

    def attach(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Room for `x`'s values and their scales, which the caller fills.

        Scales lie group by group, each group's from a multiple of four tokens.
        """
        size = x.shape[-1]
        values = torch.empty(x.numel() // size, size, dtype=self.dtype, device=x.device)
        if self.group:
            shape = size // self.group, triton.cdiv(len(values), 4) * 4
            scales = x.new_empty(shape, dtype=torch.float32).T[: len(values)]
        else:
            scales = x.new_empty(len(values), 1, dtype=torch.float32)
        vars(x)["quantized"] = {self: (values, scales)}
        return values, scales

    def quantize(self, x: Tensor, tuning: Tuning) -> tuple[Tensor, Tensor]:
        if self not in vars(x).get("quantized", ()):
            self._launch(x, None, *self.attach(x), "", False, tuning)
        return vars(x).pop("quantized")[self]

    def activate(self, x: Tensor, name: str, gated: bool, tuning: Tuning) -> Tensor:
        out = x.new_empty(len(x), x.shape[1] // (1 + gated))
        self._launch(x, out, *self.attach(out), name, gated, tuning)
        return out

    def _launch(
        self,
        x: Tensor,
        out: Tensor | None,
        values: Tensor,
        scales: Tensor,
        name: str,
        gated: bool,
        tuning: Tuning,
    ) -> None:
        tokens, size = values.shape
        block = triton.next_power_of_2(size)
        _quantize_rows[(tokens,)](
            x,
            out,
            values,
            scales,
            SIZE=size,
            BLOCK=block,
            GROUP=self.group,
            NAME=name,
            GATED=gated,
            num_warps=warps_for(block, per_thread=16),
            **tuning.launch,
        )


@triton.constexpr_function
def max_value(dtype: tl.dtype) -> float:
    """The largest size in an 8-bit type. AMD's e4m3 stops at the same bits as the usual one."""
    return {"int8": 127.5, "fp8e4nv": 448.0, "fp8e4b8": 224.0, "fp8e5": 57344.0}[dtype.name]


@triton.jit
def store_quantized(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, SIZE: tl.constexpr, GROUP: tl.constexpr
) -> None:
    """`x` is this program's token in float32, padded with zeros."""
    token, block = tl.program_id(0).to(tl.int64), tl.arange(0, x.shape[0])
    count: tl.constexpr = x.shape[0] // GROUP if GROUP else 1
    integer: tl.constexpr = values.dtype.element_ty == tl.int8
    groups = x.reshape(count, x.shape[0] // count)
    scale = tl.maximum(tl.max(tl.abs(groups), 1), 1e-20) / max_value(values.dtype.element_ty)
    scaled = (groups * (1 / scale)[:, None]).reshape(x.shape[0])
    if integer:
        scaled = tl.clamp(tl.floor(scaled + 0.5), -128, 127)
    tl.store(values + token * SIZE + block, scaled, block < SIZE)
    real: tl.constexpr = SIZE // GROUP if GROUP else 1
    pitch = tl.cdiv(tl.num_programs(0), 4) * 4
    tl.store(scales + tl.arange(0, count) * pitch + token, scale, tl.arange(0, count) < real)


@triton.jit
def _quantize_rows(
    x: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    NAME: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source = x + token * (SIZE * (1 + GATED)) + columns
    row = activate(tl.load(source, columns < SIZE, other=0).to(tl.float32), NAME)
    if GATED:
        row *= multiplier(tl.load(source + SIZE, columns < SIZE, other=0), NAME)
    if out is not None:
        tl.store(out + token * SIZE + columns, row, columns < SIZE)
    store_quantized(row, values, scales, SIZE, GROUP)
