"""Mamba, which has a recurrent state and no attention."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api import (
    Batch,
    BuildContext,
    CausalLM,
    ColumnParallelLinear,
    Convolution,
    Embedding,
    LMHead,
    NormOp,
    RMSNorm,
    RowParallelLinear,
    SelectiveScan,
)


class Mixer(nn.Module):
    """The caller applies `out_proj`, to the tokens that it wants."""

    def __init__(
        self, config: Any, inner: int, state: int, rank: int, width: int, biases: tuple[bool, bool]
    ) -> None:
        super().__init__()
        bias, conv_bias = biases
        self.sizes = [rank, state, state]
        self.in_proj = ColumnParallelLinear(config.hidden_size, 2 * inner, bias, chunks=2)
        self.conv1d = Convolution(inner, width, conv_bias, config.hidden_act, parallel=True)
        self.x_proj = RowParallelLinear(inner, sum(self.sizes))
        self.dt_proj = ColumnParallelLinear(rank, inner)  # The scan adds its bias, in float32.
        self.scan = SelectiveScan(inner, state, parallel=True)
        self.out_proj = RowParallelLinear(inner, config.hidden_size, bias)

    def select(self, x: Tensor) -> list[Tensor]:
        """Each token's dt, before its projection, and its B and C."""
        return list(self.x_proj(x).split(self.sizes, dim=1))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x, gate = self.in_proj(x).chunk(2, dim=1)
        x = self.conv1d(x, batch)
        dt, B, C = self.select(x)
        return self.scan(x, self.dt_proj(dt.contiguous()), B, C, gate, batch)


class WideNorm(RMSNorm):
    """Keeps the residual stream in float32."""

    def outline(self, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        return torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(NormOp(self.size, self.eps, False, torch.float32))
        room = context.allocate((self.size,), torch.float32)
        self.weight = context.expect(f"{name}.weight", room, is_gain=True)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        normed, total = self.op(x.float(), residual, self.weight)
        normed = normed.to(x.dtype)
        if self.adapter:
            self.adapter(normed, total)
        return normed, total


class MambaBlock(nn.Module):
    def __init__(self, norm: RMSNorm, mixer: Any) -> None:
        super().__init__()
        self.norm, self.mixer = norm, mixer

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = self.norm(x, residual)
        return self.mixer.out_proj(self.mixer(x, batch)), stream


class Mamba(CausalLM):
    renames: ClassVar = {r"^backbone\.embedding\.": "backbone.embeddings."}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        norm = WideNorm if config.residual_in_fp32 else RMSNorm
        size, eps = config.hidden_size, config.layer_norm_epsilon
        self.backbone: Any = nn.Module()
        self.backbone.embeddings = Embedding(config.vocab_size, size)
        self.backbone.layers = nn.ModuleList(
            MambaBlock(norm(size, eps), self.make_mixer(config))
            for _ in range(config.num_hidden_layers)
        )
        self.backbone.norm_f = norm(size, eps)
        self.lm_head = LMHead(self.backbone.embeddings, tied=config.tie_word_embeddings)

    def make_mixer(self, config: Any) -> nn.Module:
        sizes = config.intermediate_size, config.state_size, config.time_step_rank
        return Mixer(config, *sizes, config.conv_kernel, (config.use_bias, config.use_conv_bias))

    def forward(self, batch: Batch) -> Tensor:
        x, residual = self.backbone.embeddings(batch.token_ids), None
        for block in self.backbone.layers:
            x, residual = block(x, residual, batch)
        return self.backbone.norm_f(x, residual)[0]
