"""LFM2 and LFM2-MoE: a short gated convolution takes attention's place in most layers."""

from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    BuildContext,
    CheckpointError,
    ColumnParallelLinear,
    Convolution,
    DecoderLM,
    Experts,
    GatedMLP,
    Layer,
    MultiplyOp,
    RMSNorm,
    Router,
    Routing,
    RowParallelLinear,
    SparseMLP,
    Split,
)


class Gate(Layer):
    """Multiplies `x` in place."""

    parallel = True
    featurewise = 0, 1

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def split_features(self, split: Split) -> None:
        self.channels = split.shard().local_size

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(MultiplyOp(self.channels, context.dtype))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.op(x, gate)


class ShortConvolution(nn.Module):
    """As with `SelfAttention`, the decoder layer applies `o_proj`."""

    def __init__(self, size: int, width: int, bias: bool) -> None:
        super().__init__()
        self.in_proj = ColumnParallelLinear(size, 3 * size, bias, chunks=3)
        self.conv, self.gate = Convolution(size, width, bias, parallel=True), Gate(size)
        self.o_proj = RowParallelLinear(size, size, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        B, C, x = self.in_proj(x).chunk(3, dim=1)
        return self.gate(self.conv(self.gate(x, B), batch), C)


class Lfm2(DecoderLM):
    renames: ClassVar = {
        r"(?<=\d)\.conv\.": ".self_attn.",
        r"\.out_proj\b": ".o_proj",
        r"\.([qk])_layernorm\b": r".\1_norm",
        r"\.operator_norm\b": ".input_layernorm",
        r"\.ffn_norm\b": ".post_attention_layernorm",
        r"\.feed_forward\.": ".mlp.",
        r"\.w1\b": ".gate_proj",
        r"\.w2\b": ".down_proj",
        r"\.w3\b": ".up_proj",
        r"\.mlp\.expert_bias": ".mlp.gate.expert_bias",
        r"\bembedding_norm\b": "norm",
    } | DecoderLM.renames
    fixed_options: ClassVar = DecoderLM.fixed_options | {"block_use_swiglu": True}

    def __init__(self, config: Any) -> None:
        config.rms_norm_eps = config.norm_eps
        super().__init__(config)

    def style(self, index: int) -> AttentionStyle:
        return AttentionStyle(qk_norm=RMSNorm)

    def make_attention(self, index: int) -> nn.Module:
        config, kind = self.config, self.config.layer_types[index]
        if kind == "conv":
            return ShortConvolution(config.hidden_size, config.conv_L_cache, config.conv_bias)
        if kind != "full_attention":
            raise CheckpointError(
                f"config.json has {kind!r} in layer_types, which isn't implemented."
            )
        return super().make_attention(index)

    def make_mlp(self, index: int) -> nn.Module:
        config, inner = self.config, self.config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            inner = 2 * inner // 3
            if config.block_ffn_dim_multiplier is not None:
                inner = int(config.block_ffn_dim_multiplier * inner)
                inner += -inner % config.block_multiple_of
        return GatedMLP(config.hidden_size, inner, "silu")


class Lfm2Moe(Lfm2):
    def make_mlp(self, index: int) -> nn.Module:
        config, size = self.config, self.config.hidden_size
        if index < config.num_dense_layers:
            return GatedMLP(size, config.intermediate_size, "silu")
        count, top_k = config.num_experts, config.num_experts_per_tok
        routing = Routing(
            experts=count,
            top_k=top_k,
            sigmoid=True,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        return SparseMLP(
            Router(size, routing, "expert_bias" if config.use_expert_bias else None),
            Experts(count, top_k, size, config.moe_intermediate_size, "silu"),
        )
