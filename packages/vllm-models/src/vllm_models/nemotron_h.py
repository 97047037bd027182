"""Nemotron-H: each layer is Mamba-2, or attention with no positions, or an MLP, or experts."""

from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    ColumnParallelLinear,
    DecoderLM,
    Experts,
    Linear,
    RMSNorm,
    Router,
    Routing,
    RowParallelLinear,
    SelfAttention,
    Stacking,
)
from vllm_models.mamba import WideNorm
from vllm_models.mamba2 import Mamba2Mixer


class MLP(nn.Module):
    """It has no gate."""

    def __init__(self, config: Any, inner: int, reduced_by: Experts | None = None) -> None:
        super().__init__()
        size, bias = config.hidden_size, config.mlp_bias
        self.up_proj = ColumnParallelLinear(size, inner, bias, activation=config.mlp_hidden_act)
        self.down_proj = RowParallelLinear(inner, size, bias, reduced_by=reduced_by)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj(self.up_proj(x))


class MoE(nn.Module):
    """Routed experts beside a shared one. The routed ones may work in a narrower, latent space."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        size, count, top_k = config.hidden_size, config.n_routed_experts, config.num_experts_per_tok
        routing = Routing(
            experts=count,
            top_k=top_k,
            sigmoid=True,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            groups=config.n_group,
            top_groups=config.topk_group,
            group_leaders=2,
        )
        self.gate = Router(size, routing, "e_score_correction_bias")
        self.latent = config.moe_latent_size
        self.experts = Experts(
            count,
            top_k,
            self.latent or size,
            config.moe_intermediate_size,
            config.mlp_hidden_act,
            names=("up_proj", "down_proj"),
            stacking=Stacking(),
        )
        shared_inner = config.moe_shared_expert_intermediate_size
        self.shared_experts = MLP(config, shared_inner, None if self.latent else self.experts)
        if self.latent:
            self.fc1_latent_proj = Linear(size, self.latent, config.mlp_bias)
            self.fc2_latent_proj = Linear(self.latent, size, config.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ids, weights = self.gate(x, batch)
        shared = self.shared_experts(x, batch)
        if not self.latent:
            return self.experts(x, ids, weights, shared)
        return self.fc2_latent_proj(self.experts(self.fc1_latent_proj(x), ids, weights)) + shared


class Block(nn.Module):
    def __init__(self, norm: RMSNorm, mixer: Any) -> None:
        super().__init__()
        self.norm, self.mixer = norm, mixer

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, last: bool
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.norm(x, residual)
        if isinstance(self.mixer, MLP | MoE):
            x, stream = batch.narrow(x, stream) if last else (x, stream)
            return self.mixer(x, batch), stream
        x = self.mixer(x, batch)
        x, stream = batch.narrow(x, stream) if last else (x, stream)
        attends = isinstance(self.mixer, SelfAttention)
        return (self.mixer.o_proj if attends else self.mixer.out_proj)(x), stream


class NemotronH(DecoderLM):
    renames: ClassVar = {
        r"^backbone\.": "model.",
        r"^model\.embeddings?\.": "model.embed_tokens.",
        r"^model\.norm_f\.": "model.norm.",
    }
    ignored = (r"^mtp\.",)  # Layers that draft tokens.
    fixed_options: ClassVar = {"sliding_window": None, "n_shared_experts": 1}

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The first releases have `attention_head_dim`. All have a config class of their own."""
        older = {"head_dim": values["attention_head_dim"]} if "attention_head_dim" in values else {}
        return older | values | {"auto_map": None}

    def make_layer(self, index: int) -> nn.Module:
        config, kind = self.config, self.config.hybrid_override_pattern[index]
        mixer: nn.Module
        if kind == "M":
            sizes = config.mamba_num_heads, config.mamba_head_dim, config.ssm_state_size
            mixer = Mamba2Mixer(config, *sizes, config.mamba_hidden_act)
        elif kind == "*":
            mixer = self.make_attention(index)
        else:
            mixer = MoE(config) if kind == "E" else MLP(config, config.intermediate_size)
        return Block(self.make_norm(), mixer)

    def make_norm(self) -> RMSNorm:
        norm = WideNorm if self.config.residual_in_fp32 else RMSNorm
        return norm(self.config.hidden_size, self.config.layer_norm_epsilon)

    def style(self, index: int) -> AttentionStyle:
        bias = self.config.attention_bias
        return AttentionStyle(qkv_bias=bias, output_bias=bias, rope=None)
