"""Qwen3.5 and Qwen3-Next: gated delta nets, with gated attention in every few layers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    CheckpointError,
    ColumnParallelLinear,
    Convolution,
    DecoderLayer,
    DecoderLM,
    DeltaRule,
    Experts,
    GatedAttention,
    Part,
    RMSNorm,
    Router,
    Routing,
    RowParallelLinear,
    SelfAttention,
)
from vllm_models.qwen3_vl import Qwen3Vision
from vllm_models.qwen_moe import Qwen2MoeBlock, has_experts

ZeroCenteredNorm = partial(RMSNorm, plus_one=True)


class GatedDeltaNet(nn.Module):
    """The caller applies `out_proj`, to the tokens that it wants.

    If `by_key_head`, the checkpoint has two input projections, in which each key head's rows come
    before the next one's. Otherwise it has four. Small b and a are often left unquantized, so they
    are a matmul of their own.
    """

    def __init__(self, config: Any, by_key_head: bool) -> None:
        super().__init__()
        size, heads = config.hidden_size, config.linear_num_value_heads
        rule = DeltaRule(
            key_heads=config.linear_num_key_heads,
            value_heads=heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            eps=config.rms_norm_eps,
        )
        channels, values = sum(map(math.prod, rule.qkv_parts)), math.prod(rule.value_part)

        def projection(sources: dict[str, int], parts: tuple[Part, ...]) -> ColumnParallelLinear:
            if not by_key_head:
                return ColumnParallelLinear(size, sources, parts=parts)
            regroup = partial(_regroup, [part.width for part in parts])
            return ColumnParallelLinear(size, sum(sources.values()), parts=parts, transform=regroup)

        self.in_proj_qkvz = projection(
            {"in_proj_qkv": channels, "in_proj_z": values}, (*rule.qkv_parts, rule.value_part)
        )
        self.in_proj_ba = projection({"in_proj_b": heads, "in_proj_a": heads}, rule.ba_parts)
        self.conv1d = Convolution(
            channels,
            config.linear_conv_kernel_dim,
            activation=config.hidden_act,
            parallel=True,
            parts=rule.qkv_parts,
        )
        self.rule = rule
        self.out_proj = RowParallelLinear(values, size, parts=[rule.value_part])

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkvz, ba, channels = self.in_proj_qkvz(x), self.in_proj_ba(x), self.conv1d.channels
        return self.rule(self.conv1d(qkvz[:, :channels], batch), qkvz[:, channels:], ba, batch)


def _regroup(widths: list[int], stored: Tensor) -> Tensor:
    parts = stored.unflatten(0, (-1, sum(widths))).split(widths, dim=1)
    return torch.cat([part.flatten(0, 1) for part in parts])


class LinearAttentionLayer(nn.Module):
    def __init__(
        self, mixer: GatedDeltaNet, mlp: nn.Module, make_norm: Callable[[], RMSNorm]
    ) -> None:
        super().__init__()
        self.input_layernorm, self.linear_attn = make_norm(), mixer
        self.post_attention_layernorm, self.mlp = make_norm(), mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, last: bool
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.input_layernorm(x, residual)
        x = self.linear_attn(x, batch)
        if last:
            x, stream = batch.narrow(x, stream)
        x, stream = self.post_attention_layernorm(self.linear_attn.out_proj(x), stream)
        return self.mlp(x, batch), stream


class Qwen3_5(Qwen3Vision, DecoderLM):
    sections = 11, 11, 10
    ignored = (*DecoderLM.ignored, r"^(model\.)?mtp\.")
    fixed_options: ClassVar = DecoderLM.fixed_options | {
        "attn_output_gate": True,
        "layer_scale": False,
        "linear_allow_neg_eigval": False,
        "use_sliding_window": False,
        "dual_chunk_attention_config": None,
    }
    by_key_head: ClassVar[bool] = False
    mtp_renames: ClassVar = {
        r"^(model\.)?mtp\.(?!layers\.[1-9])": "head.",
        r"^head\.layers\.0": "head.layer",
        r"^head\.pre_fc_norm_([eh])\w+": r"head.\1norm",
    }

    def make_layer(self, index: int) -> nn.Module:
        """A layer past the last one, as in a head that drafts tokens, has full attention."""
        config = self.config
        kind = config.layer_types[index] if index < config.num_hidden_layers else "full_attention"
        if kind == "full_attention":
            return DecoderLayer(self.make_attention(index), self.make_mlp(index), self.make_norm)
        if kind != "linear_attention":
            raise CheckpointError(
                f"config.json has {kind!r} in layer_types, which isn't implemented."
            )
        if (gate := getattr(config, "output_gate_type", None)) not in (None, "silu", "swish"):
            raise CheckpointError(
                f"config.json sets output_gate_type to {gate!r:.100}, which isn't implemented. "
                "It must be 'silu' or 'swish'."
            )
        mixer = GatedDeltaNet(config, self.by_key_head)
        return LinearAttentionLayer(mixer, self.make_mlp(index), self.make_norm)

    def make_norm(self) -> RMSNorm:
        return ZeroCenteredNorm(self.config.hidden_size, self.config.rms_norm_eps)

    def make_attention(self, index: int) -> nn.Module:
        return SelfAttention(self.config, self.style(index), GatedAttention)

    def style(self, index: int) -> AttentionStyle:
        return replace(super().style(index), qk_norm=ZeroCenteredNorm, rope=self.make_rope)


class Qwen3_5Moe(Qwen3_5):
    fixed_options: ClassVar = Qwen3_5.fixed_options | {"norm_topk_prob": True}

    def make_mlp(self, index: int) -> nn.Module:
        config, size = self.config, self.config.hidden_size
        count, top_k = config.num_experts, config.num_experts_per_tok
        normalize = getattr(config, "norm_topk_prob", True)
        return Qwen2MoeBlock(
            config,
            Router(size, Routing(experts=count, top_k=top_k, normalize=normalize)),
            Experts(count, top_k, size, config.moe_intermediate_size, config.hidden_act),
        )


class Qwen3Next(Qwen3_5Moe):
    fixed_options: ClassVar = Qwen3_5.fixed_options
    by_key_head = True

    def make_mlp(self, index: int) -> nn.Module:
        sparse = has_experts(self.config, index)
        return super().make_mlp(index) if sparse else Qwen3_5.make_mlp(self, index)
