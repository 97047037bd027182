"""The ops that gate a mixer's result. Those that feed a matmul also make its 8-bit input."""

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import GatedNormOp, Platform, SigmoidGateOp, SplitGatesOp
from vllm_kernels_triton.activation import activate
from vllm_kernels_triton.activation_quant import store_quantized
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait, warps_for
from vllm_kernels_triton.platform import GpuPlatform

_SPLIT_BLOCK = tl.constexpr(1024)


class _FeedsMatmul(TritonOp):
    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, GpuPlatform)
        self._act_quants = platform.act_quants

    def _attach(self, out: Tensor, wanted: bool) -> tuple[Tensor | None, Tensor | None, int]:
        """Room for `out`'s 8-bit copy and its scales, and their group. One token needs none."""
        act_quant = self._act_quants.get(out.shape[1]) if wanted and len(out) > 1 else None
        return (*act_quant.attach(out), act_quant.group) if act_quant else (None, None, 0)


@triton.jit
def _sigmoid_gate(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    quantized: tl.tensor,
    scales: tl.tensor,
    GROUP: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, gate = columns < SIZE, gate + token * GATE_STRIDE
    gates = tl.load(gate) if SHARED else tl.load(gate + columns, inside, other=0)
    values = tl.load(x + token * X_STRIDE + columns, inside, other=0)
    values = values * tl.sigmoid(gates.to(tl.float32))
    tl.store(out + token * SIZE + columns, values, inside)
    if quantized is not None:
        store_quantized(values, quantized, scales, SIZE, GROUP)


class TritonSigmoidGate(_FeedsMatmul, SigmoidGateOp):
    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        out, block = x.new_empty(x.shape), triton.next_power_of_2(self.size)
        shared = gate.shape[1] == 1  # As for a shared expert, whose result is only added up.
        _sigmoid_gate[(len(x),)](
            x,
            gate,
            out,
            *self._attach(out, not shared),
            X_STRIDE=x.stride(0),
            GATE_STRIDE=gate.stride(0),
            SHARED=shared,
            SIZE=self.size,
            BLOCK=block,
            num_warps=warps_for(block, per_thread=16),
            **self.tuning.launch,
        )
        return out


@triton.jit
def _split_gates(
    x: tl.tensor,
    rest: tl.tensor,
    gates: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is tokens, columns of `rest`. It has `WIDTH` of them, and `gates` has `SIZE`."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _SPLIT_BLOCK + tl.arange(0, _SPLIT_BLOCK)
    inside, queries = columns < WIDTH, columns < SIZE
    sources = x + token * STRIDE + columns + tl.minimum(columns // DIM * DIM, SIZE)
    kept, taken = tl.load(sources, inside), tl.load(sources + DIM, queries)
    tl.store(rest + token * WIDTH + columns, kept, inside)
    tl.store(gates + token * SIZE + columns, taken, queries)


class TritonSplitGates(TritonOp, SplitGatesOp):
    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        size = self.heads * self.head_dim
        width = x.shape[1] - size
        rest, gates = x.new_empty(len(x), width), x.new_empty(len(x), size)
        _split_gates[len(x), triton.cdiv(width, _SPLIT_BLOCK.value)](
            x,
            rest,
            gates,
            STRIDE=x.stride(0),
            WIDTH=width,
            SIZE=size,
            DIM=self.head_dim,
            **self.tuning.launch,
        )
        return rest, gates


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    quantized: tl.tensor,
    scales: tl.tensor,
    QUANT_GROUP: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has a token, with each group in a row."""
    pdl_launch_dependents(PDL)
    token, members = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    columns = tl.arange(0, ROWS)[:, None] * GROUP + members
    inside = (members < GROUP) & (columns < SIZE)
    if SHARED:
        gamma = tl.load(weight + members, members < GROUP, other=0)
    else:
        gamma = tl.load(weight + columns, inside, other=0)
    pdl_wait(PDL)
    values = tl.load(x + token * X_STRIDE + columns, inside, other=0).to(tl.float32)
    gates = tl.load(gate + token * GATE_STRIDE + columns, inside, other=0).to(tl.float32)
    gated = values * activate(gates, "silu")
    measured = gated if GATE_FIRST else values
    values = gated * tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / GROUP + EPS) * gamma
    tl.store(out + token * SIZE + columns, values, inside)
    if quantized is not None:
        store_quantized(values.reshape(ROWS * BLOCK), quantized, scales, SIZE, QUANT_GROUP)


class TritonGatedNorm(_FeedsMatmul, GatedNormOp):
    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        out, block = x.new_empty(x.shape), triton.next_power_of_2(self.group_size)
        rows = triton.next_power_of_2(self.size // self.group_size)
        _gated_norm[(len(x),)](
            x,
            gate,
            weight,
            out,
            *self._attach(out, block == self.group_size or rows == 1),  # With no gaps in the row.
            X_STRIDE=x.stride(0),
            GATE_STRIDE=gate.stride(0),
            SHARED=len(weight) == self.group_size,
            SIZE=self.size,
            GROUP=self.group_size,
            ROWS=rows,
            BLOCK=block,
            EPS=self.eps,
            GATE_FIRST=self.gate_first,
            num_warps=warps_for(rows * block, per_thread=16),
            **self.tuning.launch,
        )
        return out
