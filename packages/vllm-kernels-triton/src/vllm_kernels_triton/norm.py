"""The residual add and the norm, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import NormOp, Platform
from vllm_kernels_triton.activation_quant import store_quantized
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait, warps_for
from vllm_kernels_triton.platform import GpuPlatform


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    quantized: tl.tensor,
    scales: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    places = tl.program_id(0).to(tl.int64) * SIZE + columns
    gamma = tl.load(weight + columns, inside).to(tl.float32)
    pdl_wait(PDL)
    total = tl.load(x + places, inside, other=0)
    if residual is not None:
        total += tl.load(residual + places, inside, other=0)
        tl.store(residual + places, total, inside)
    values = total.to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values) / SIZE, 0)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + EPS) * gamma
    if bias is not None:
        values += tl.load(bias + columns, inside)
    tl.store(out + places, values, inside)
    if quantized is not None:
        store_quantized(tl.where(inside, values, 0), quantized, scales, SIZE, GROUP)


class TritonNorm(TritonOp, NormOp):
    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, GpuPlatform)
        self._act_quants = platform.act_quants

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        residual = None if residual is None else residual.contiguous()
        out, block = torch.empty_like(x), triton.next_power_of_2(self.size)
        act_quant = self._act_quants.get(self.size) if x.numel() > self.size else None
        quantized, scales = act_quant.attach(out) if act_quant else (None, None)
        _add_norm[(x.numel() // self.size,)](
            x,
            residual,
            weight,
            bias,
            out,
            quantized,
            scales,
            SIZE=self.size,
            BLOCK=block,
            EPS=self.eps,
            CENTERED=self.centered,
            GROUP=act_quant.group if act_quant else 0,
            num_warps=warps_for(block, per_thread=16),
            **self.tuning.launch,
        )
        return out, x if residual is None else residual
