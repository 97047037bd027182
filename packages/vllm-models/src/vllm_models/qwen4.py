"""Qwen4: Qwen3.5 with sparse attention, hyper-connections and embeddings of n-grams."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    BuildContext,
    DecoderLM,
    DeltaRule,
    Experts,
    Linear,
    Router,
    Routing,
    SelfAttention,
    SigmoidGateOp,
    Stacking,
)
from vllm_models.deepseek import check_layer_types
from vllm_models.hyper import GatedResidual, HyperDecoder, HyperJoin
from vllm_models.ngram_embedding import PerLayerEmbedding
from vllm_models.qwen3_5 import GatedDeltaNet, Qwen3_5, ZeroCenteredNorm
from vllm_models.qwen_moe import Qwen2MoeBlock
from vllm_models.sparse.attention import SparseGatedAttention
from vllm_models.sparse.indexer import Compressor, TopEntries, positive
from vllm_models.text_half import TextHalf

_LAYER_TYPES = "linear_attention", "indexed_attention", "qwen_sparse_attention"
_OPEN = 32  # A gate that SiLU leaves as it is, and that divides with no rounding.


class SigmoidDeltaRule(DeltaRule):
    """Its gate is a sigmoid. The op's own is held open, so that every device's kernel serves."""

    capturable = True  # If its op is.

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        size, gains = self.value_heads * self.value_dim, f"{name.rpartition('.')[0]}.norm.weight"
        context.expect(gains, self.weights.gains, adjust=lambda x: x.div_(_OPEN))
        self._open = torch.full((size,), _OPEN, dtype=context.dtype, device=context.platform.device)
        self._gate = context.ops.bind(SigmoidGateOp(size, context.dtype))

    def forward(self, qkv: Tensor, gate: Tensor, ba: Tensor, batch: Batch) -> Tensor:
        return self._gate(super().forward(qkv, self._open.expand_as(gate), ba, batch), gate)


class QwenIndexer(nn.Module):
    """It chooses groups of tokens, by their mean key."""

    def __init__(self, config: Any, rope: Any) -> None:
        super().__init__()
        heads, dim = positive(config, "indexer_n_heads"), positive(config, "indexer_head_dim")
        ratio, self.sizes = config.indexer_compress_ratio, [heads * dim, dim]
        self.index_qk_proj = Linear(config.hidden_size, sum(self.sizes))
        self.q_layernorm = ZeroCenteredNorm(dim, config.rms_norm_eps)
        self.k_layernorm = ZeroCenteredNorm(dim, config.rms_norm_eps)
        self.keys = Compressor(dim, ratio, norm=self.k_layernorm, rope=rope)
        top_k = positive(config, "indexer_budget") // ratio
        self.top = TopEntries(self.keys, heads, top_k, self.q_layernorm)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        queries, key = self.index_qk_proj(x).split(self.sizes, dim=1)
        self.keys(key, batch)
        return self.top(queries, None, batch)


class QwenSparseAttention(SelfAttention):
    def __init__(self, config: Any) -> None:
        bias = config.attention_bias
        style = AttentionStyle(qkv_bias=bias, output_bias=bias, qk_norm=ZeroCenteredNorm)
        span = positive(config, "indexer_compress_ratio")
        super().__init__(config, style, partial(SparseGatedAttention, span=span))
        self.indexer = QwenIndexer(config, self.attn.rope)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn(self.qkv_proj(x), batch, self.indexer(x, batch))


class Qwen4Layer(nn.Module):
    def __init__(self, config: Any, index: int, mlp: nn.Module) -> None:
        super().__init__()
        embedded = list(getattr(config, "ple_layer_ids", None) or ())  # These count from one.
        has_ple = index + 1 in embedded
        self.ple = PerLayerEmbedding(config, embedded.index(index + 1)) if has_ple else None
        self.is_linear = config.layer_types[index] == "linear_attention"
        if self.is_linear:
            self.linear_attn = net = GatedDeltaNet(config, by_key_head=False)
            if (config.output_gate_type or config.hidden_act) == "sigmoid":
                rule = net.rule
                sizes = rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim
                net.rule = SigmoidDeltaRule(*sizes, rule.eps)
        else:
            self.self_attn = QwenSparseAttention(config)
        self.attn_hyper_connection = GatedResidual(config)
        self.mlp_hyper_connection, self.mlp = GatedResidual(config), mlp
        self.join = HyperJoin(config.hc_count, config.hidden_size)

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        if self.ple:
            streams = streams + self.ple(streams, batch)
        x, post = self.attn_hyper_connection(streams)
        if self.is_linear:
            x = self.linear_attn.out_proj(self.linear_attn(x, batch))
        else:
            x = self.self_attn.o_proj(self.self_attn(x, batch))
        streams = self.join(x, streams, post)
        x, post = self.mlp_hyper_connection(streams)
        return self.join(self.mlp(x, batch), streams, post)


class Qwen4(TextHalf, DecoderLM):
    renames: ClassVar = {r"^(?=embed_tokens|layers|hyper_connection_mixer)": "model."}
    ignored = (*DecoderLM.ignored, r"^(model\.)?mtp\.")
    fixed_options: ClassVar = Qwen3_5.fixed_options | {"indexer_kv_heads": 1}

    def __init__(self, config: Any) -> None:
        check_layer_types(config.get_text_config(), "layer_types", _LAYER_TYPES)
        super().__init__(config)
        ends = {"hyper_connection_mixer": GatedResidual(self.config, final=True)}
        self.model = HyperDecoder(self.model, self.config.hc_count, **ends)  # type: ignore[assignment]

    def make_layer(self, index: int) -> nn.Module:
        return Qwen4Layer(self.config, index, self.make_mlp(index))


class Qwen4Moe(Qwen4):
    def make_mlp(self, index: int) -> nn.Module:
        config, size = self.config, self.config.hidden_size
        count, top_k = config.num_experts, config.num_experts_per_tok
        inner, activation = config.moe_intermediate_size, config.hidden_act
        return Qwen2MoeBlock(
            config,
            Router(size, Routing(experts=count, top_k=top_k, normalize=config.norm_topk_prob)),
            Experts(count, top_k, size, inner, activation, stacking=Stacking()),
        )
