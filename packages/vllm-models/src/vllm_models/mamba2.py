"""Mamba-2, whose state has heads that each decay at one rate."""

from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    Batch,
    ColumnParallelLinear,
    Convolution,
    GatedRMSNorm,
    RowParallelLinear,
    SSDScan,
)
from vllm_models.mamba import Mamba


class Mamba2Mixer(nn.Module):
    """The caller applies `out_proj`, to the tokens that it wants."""

    def __init__(self, config: Any, heads: int, head_dim: int, state: int, activation: str) -> None:
        super().__init__()
        size, inner, groups = config.hidden_size, heads * head_dim, config.n_groups
        parallel = groups > 1  # The norm spans a group, so ranks take whole ones.
        limit = config.time_step_limit
        self.scan = SSDScan(heads, head_dim, groups, state, dt_limit=limit, parallel=parallel)
        x, dt, B, C = self.scan.parts()
        channels = inner + 2 * groups * state
        self.in_proj = ColumnParallelLinear(
            size, inner + channels + heads, config.use_bias, parts=(x, x, B, C, dt)
        )
        self.conv1d = Convolution(
            channels,
            config.conv_kernel,
            config.use_conv_bias,
            activation,
            parallel=parallel,
            parts=(x, B, C),
        )
        self.norm = GatedRMSNorm(
            inner, config.layer_norm_epsilon, group_size=x.width, gate_first=True, parallel=parallel
        )
        self.out_proj = RowParallelLinear(inner, size, config.use_bias, parts=(x,))
        self.in_proj.parallel = self.out_proj.parallel = parallel

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        scan = self.scan  # Its sizes are this rank's.
        inner, modes = scan.heads * scan.head_dim, scan.groups * scan.size
        gate, xBC, dt = self.in_proj(x).split([inner, inner + 2 * modes, scan.heads], dim=1)
        x, B, C = self.conv1d(xBC, batch).split([inner, modes, modes], dim=1)
        return self.norm(scan(x, dt, B, C, batch), gate)


class Mamba2(Mamba):
    fixed_options: ClassVar = {"rms_norm": True}

    def make_mixer(self, config: Any) -> nn.Module:
        return Mamba2Mixer(
            config, config.num_heads, config.head_dim, config.state_size, config.hidden_act
        )
