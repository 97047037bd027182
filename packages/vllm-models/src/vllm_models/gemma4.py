"""Gemma 4: dense, with experts beside each MLP, or with an embedding for each layer.

Its global layers have wider heads than its local ones, and may use their keys as values. The last
layers may keep no cache, and read that of the last earlier layer of their type.
"""

from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api import (
    Attention,
    Batch,
    BuildContext,
    CheckpointError,
    ColumnParallelLinear,
    Decoder,
    Embedding,
    Experts,
    GatedMLP,
    Layer,
    Linear,
    MultiplyOp,
    NormOp,
    RMSNorm,
    Rope,
    Router,
    Routing,
    RowParallelLinear,
    ScaleOp,
    SharedAttention,
    Stacking,
    layer_window,
)
from vllm_models.gemma import Gemma2
from vllm_models.gemma4_vision import Gemma4Vision


class Gemma4Attention(nn.Module):
    def __init__(self, config: Any, index: int, has_tower: bool) -> None:
        super().__init__()
        own, window = config.per_layer_config[index], layer_window(config, index)
        heads, kv_heads, dim = own.num_attention_heads, own.num_key_value_heads, own.head_dim
        self.q_norm, self.k_norm = (RMSNorm(dim, config.rms_norm_eps) for _ in range(2))
        both_ways = has_tower and config.use_bidirectional_attention == "vision"
        attn = Attention(
            heads,
            kv_heads,
            dim,
            scale=1,
            window=window,
            rope=Rope(config, dim, layer_type=config.layer_types[index]),
            qk_norms=(self.q_norm, self.k_norm),
            value_norm=True,
            keys_as_values=config.attention_k_eq_v and not window,
            bidirectional_images=both_ways and (window is not None or _is_unified(config)),
        )
        sources = {"q_proj": heads * dim, "k_proj": kv_heads * dim}
        if not attn.keys_as_values:
            sources["v_proj"] = kv_heads * dim
        size, bias = config.hidden_size, config.attention_bias
        self.qkv_proj = ColumnParallelLinear(size, sources, bias, heads=attn)
        self.o_proj = RowParallelLinear(heads * dim, size, bias, heads=attn)
        self.attn = attn

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn(self.qkv_proj(x), batch)


class CachelessAttention(nn.Module):
    def __init__(self, config: Any, source: Attention) -> None:
        super().__init__()
        self.q_norm = RMSNorm(source.head_dim, config.rms_norm_eps)
        self.attn = attn = SharedAttention(source, self.q_norm)
        size, inner = config.hidden_size, source.num_heads * source.head_dim
        self.q_proj = ColumnParallelLinear(size, inner, config.attention_bias, parts=attn.parts)
        self.o_proj = RowParallelLinear(inner, size, config.attention_bias, parts=attn.parts)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn(self.q_proj(x), batch)


class RouterNorm(RMSNorm):
    """Its gains are the router's `scale`, over the root of their number."""

    def bind(self, context: BuildContext, name: str) -> None:
        self.has_weight = False
        super().bind(context, name)
        stored, factor = f"{name.rpartition('.')[0]}.router.scale", self.size**-0.5
        context.expect(stored, self.weight, is_gain=True, adjust=lambda gains: gains.mul_(factor))


class LayerScalar(Layer):
    """A stored factor, which multiplies both terms of a layer's result."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def outline(self, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        return torch.empty_like(x), torch.empty_like(x)

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(MultiplyOp(self.size, context.dtype))
        self._by_token = context.allocate((context.config.step_tokens, 1))
        context.expect(name, context.allocate((1,)), is_gain=True, adjust=self._by_token.copy_)

    def forward(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        factors = self._by_token[: len(x)]
        return self.op(x, factors), self.op(stream, factors)


class Product(Layer):
    """`x * factors`, which may overwrite `x`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(MultiplyOp(self.size, context.dtype))

    def forward(self, x: Tensor, factors: Tensor) -> Tensor:
        return self.op(x, factors)


class Sum(Layer):
    """`(x + y) * scale`. The norm's kernel adds them, so `y` may be overwritten."""

    def __init__(self, size: int, scale: float = 1) -> None:
        super().__init__()
        self.size, self.scale = size, scale

    def bind(self, context: BuildContext, name: str) -> None:
        self._norm = context.ops.bind(NormOp(self.size, 1.0, False, context.dtype))
        self._gains = context.allocate((self.size,)).fill_(1)
        self._scale = context.ops.bind(ScaleOp(self.scale, context.dtype))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        total = self._norm(x, y, self._gains)[1]
        return total if self.scale == 1 else self._scale(total)


class Gemma4Layer(nn.Module):
    def __init__(self, config: Any, attention: Any, mlp: nn.Module) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm, self.self_attn = RMSNorm(size, eps), attention
        self.post_attention_layernorm = RMSNorm(size, eps)
        self.pre_feedforward_layernorm, self.mlp = RMSNorm(size, eps), mlp
        self.post_feedforward_layernorm = RMSNorm(size, eps)
        self.layer_scalar = LayerScalar(size)
        self.has_experts = getattr(config, "enable_moe_block", False)
        if self.has_experts:
            count, top_k = config.num_experts, config.top_k_experts
            inner, activation = config.moe_intermediate_size, config.hidden_activation
            routing = Routing(experts=count, top_k=top_k, normalize=True)
            self.router_norm = RouterNorm(size, eps)
            self.router = Router(size, routing, scales="per_expert_scale")
            self.experts = Experts(count, top_k, size, inner, activation, stacking=Stacking())
            self.post_feedforward_layernorm_1 = RMSNorm(size, eps)
            self.pre_feedforward_layernorm_2 = RMSNorm(size, eps)
            self.post_feedforward_layernorm_2 = RMSNorm(size, eps)
        if width := _per_layer_width(config):
            self.add, self.multiply = Sum(size), Product(width)
            self.per_layer_input_gate = Linear(size, width, activation=config.hidden_activation)
            self.per_layer_projection = Linear(width, size)
            self.post_per_layer_input_norm = RMSNorm(size, eps)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: Batch,
        last: bool,
        own_input: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.input_layernorm(x, residual)
        x = self.self_attn(x, batch)
        if last:
            x, stream = batch.narrow(x, stream)
            own_input = None if own_input is None else batch.narrow(own_input)[0]
        x = self.post_attention_layernorm(self.self_attn.o_proj(x))[0]
        x, stream = self.pre_feedforward_layernorm(x, stream)
        terms = self._mixture(x, stream, batch) if self.has_experts else [self.mlp(x, batch)]
        x = self.post_feedforward_layernorm(*terms)[0]
        if own_input is not None:
            stream = self.add(x, stream)
            x = self.multiply(self.per_layer_input_gate(stream), own_input)
            x = self.post_per_layer_input_norm(self.per_layer_projection(x))[0]
        return self.layer_scalar(x, stream)

    def _mixture(self, x: Tensor, stream: Tensor, batch: Batch) -> list[Tensor]:
        """The router goes first, so that the dense MLP's weights stream in while it chooses."""
        choice = self.router(self.router_norm(stream)[0], batch)
        routed, dense = self.pre_feedforward_layernorm_2(stream)[0], self.mlp(x, batch)
        routed, dense = self.experts(routed, *choice), self.post_feedforward_layernorm_1(dense)[0]
        return [self.post_feedforward_layernorm_2(routed)[0], dense]


class PerLayerDecoder(Decoder):
    """Each layer has an input of its own, from the token's id and from its embedding."""

    def __init__(self, config: Any, plain: Decoder) -> None:
        super().__init__(plain.embed_tokens, plain.layers, plain.norm)
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise CheckpointError(
                f"config.json sets vocab_size_per_layer_input to "
                f"{config.vocab_size_per_layer_input}. It must cover all {config.vocab_size} ids."
            )
        size, self.width = config.hidden_size, _per_layer_width(config)
        self.pad_id = config.pad_token_id or 0  # It stands in for an image's tokens.
        total = len(self.layers) * self.width
        self.embed_tokens_per_layer = Embedding(
            config.vocab_size_per_layer_input, total, scale=self.width**0.5
        )
        self.per_layer_model_projection = Linear(size, total)
        # The projection is to be divided by the root of `size`, which a norm feels only in epsilon.
        self.per_layer_projection_norm = RMSNorm(self.width, config.rms_norm_eps * size)
        self.blend = Sum(self.width, scale=0.5**0.5)

    def forward(self, batch: Batch) -> Tensor:
        x, residual = batch.embed(self.embed_tokens), None
        projected = self.per_layer_model_projection(x).view(-1, self.width)
        ids = batch.token_ids.clone() if batch.inputs else batch.token_ids
        for image in batch.inputs:
            ids[image.first : image.end].fill_(self.pad_id)
        looked_up = self.embed_tokens_per_layer(ids).view(-1, self.width)
        inputs = self.blend(self.per_layer_projection_norm(projected)[0], looked_up)
        by_layer = inputs.view(len(x), -1).split(self.width, dim=1)
        for layer, own_input in zip(self.layers, by_layer, strict=True):
            x, residual = layer(x, residual, batch, layer is self.layers[-1], own_input)
        return self.norm(x, residual)[0]


class Gemma4(Gemma4Vision, Gemma2):
    renames: ClassVar = Gemma2.renames | {
        r"\.router\.proj\.": ".router.",
        r"^vision_embedder\.|^embed_vision\.(?=patch_|pos_)": "vision_tower.",
        r"\.multimodal_embedder\.": ".",
    }
    # With "vision", only an image's tokens see those after them.
    fixed_options: ClassVar = {"use_bidirectional_attention": "vision", "is_causal": True}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if _per_layer_width(self.config):
            self.model = PerLayerDecoder(self.config, self.model)
        # Some checkpoints keep what these layers would need for keys and values of their own.
        cacheless = filter(self._is_cacheless, range(self.config.num_hidden_layers))
        unused = (rf"^model\.layers\.{index}\.self_attn\.[kv]_" for index in cacheless)
        self.ignored = (*self.ignored, *unused)

    @cached_property
    def _sources(self) -> dict[str, Attention]:
        """Of each type of layer, the latest to be made with a cache."""
        return {}

    def _is_cacheless(self, index: int) -> bool:
        return index >= self.config.num_hidden_layers - self.config.num_kv_shared_layers

    def make_norm(self) -> RMSNorm:
        return RMSNorm(self.config.hidden_size, self.config.rms_norm_eps)

    def make_layer(self, index: int) -> nn.Module:
        return Gemma4Layer(self.config, self.make_attention(index), self.make_mlp(index))

    def make_attention(self, index: int) -> nn.Module:
        config, kind = self.config, self.config.layer_types[index]
        if not self._is_cacheless(index):
            attention = Gemma4Attention(config, index, self.has_tower)
            self._sources[kind] = attention.attn
            return attention
        if kind not in self._sources:
            raise CheckpointError(
                f"config.json sets num_kv_shared_layers to {config.num_kv_shared_layers}, which "
                f"leaves no layer of the type {kind} with a cache for layer {index} to read."
            )
        return CachelessAttention(config, self._sources[kind])

    def make_mlp(self, index: int) -> nn.Module:
        config = self.config
        doubled = config.use_double_wide_mlp and self._is_cacheless(index)
        inner = config.intermediate_size * (2 if doubled else 1)
        return GatedMLP(config.hidden_size, inner, config.hidden_activation)


def _per_layer_width(config: Any) -> int:
    """The unified models have none, whatever their config.json says."""
    return 0 if _is_unified(config) else config.hidden_size_per_layer_input or 0


def _is_unified(config: Any) -> bool:
    return config.model_type == "gemma4_unified_text"
