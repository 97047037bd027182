"""Jamba: Mamba layers, a few of attention with no positions, and mixtures of experts."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import AttentionStyle, Batch, Experts, RMSNorm, Router, Routing, SparseMLP
from vllm_models.llama import Llama
from vllm_models.mamba import Mixer


class NormedMixer(Mixer):
    def __init__(self, config: Any) -> None:
        inner = config.mamba_expand * config.hidden_size
        sizes = inner, config.mamba_d_state, config.mamba_dt_rank, config.mamba_d_conv
        super().__init__(config, *sizes, (config.mamba_proj_bias, config.mamba_conv_bias))
        norms = (RMSNorm(size, config.rms_norm_eps) for size in self.sizes)
        self.dt_layernorm, self.b_layernorm, self.c_layernorm = norms

    def select(self, x: Tensor) -> list[Tensor]:
        norms = self.dt_layernorm, self.b_layernorm, self.c_layernorm
        parts = zip(norms, super().select(x), strict=True)
        return [norm(part.contiguous())[0] for norm, part in parts]


class HybridLayer(nn.Module):
    def __init__(self, mixer: Any, mlp: nn.Module, make_norm: Callable[[], RMSNorm]) -> None:
        super().__init__()
        self.input_layernorm, self.pre_ff_layernorm = make_norm(), make_norm()
        recurrent = isinstance(mixer, Mixer)
        self.add_module("mamba" if recurrent else "self_attn", mixer)
        self._halves = mixer, mixer.out_proj if recurrent else mixer.o_proj
        self.feed_forward = mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, last: bool
    ) -> tuple[Tensor, Tensor]:
        mix, project = self._halves
        x, stream = self.input_layernorm(x, residual)
        x = mix(x, batch)
        if last:
            x, stream = batch.narrow(x, stream)
        x, stream = self.pre_ff_layernorm(project(x), stream)
        return self.feed_forward(x, batch), stream


class Jamba(Llama):
    renames: ClassVar = {r"\.final_layernorm\.": ".norm.", r"\.router\.": ".gate."}

    def make_layer(self, index: int) -> nn.Module:
        attends = self.config.layers_block_type[index] == "attention"
        mixer = self.make_attention(index) if attends else NormedMixer(self.config)
        return HybridLayer(mixer, self.make_mlp(index), self.make_norm)

    def style(self, index: int) -> AttentionStyle:
        return AttentionStyle(rope=None, window=getattr(self.config, "sliding_window", None))

    def make_mlp(self, index: int) -> nn.Module:
        config, size = self.config, self.config.hidden_size
        count, top_k = config.layers_num_experts[index], config.num_experts_per_tok
        if count == 1:
            return super().make_mlp(index)
        return SparseMLP(
            Router(size, Routing(experts=count, top_k=top_k, normalize=False)),
            Experts(count, top_k, size, config.intermediate_size, config.hidden_act),
        )
