"""DeepSeek V4: attention to a short window and to compressed entries, and hyper-connections."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api import (
    Batch,
    BuildContext,
    CheckpointError,
    ColumnParallelLinear,
    DecoderLM,
    EngineConfig,
    Experts,
    GatedMLP,
    Group,
    HeadNormOp,
    Layer,
    Linear,
    Part,
    RMSNorm,
    Rope,
    Router,
    Routing,
    RowParallelLinear,
    Shard,
    Sharding,
    SoftplusRouteOp,
    SparseAttentionOp,
    Split,
)
from vllm_models.deepseek import LIMITED_SWIGLU, DeepseekMoE
from vllm_models.hyper import HyperDecoder, HyperLayer, HyperMix
from vllm_models.sparse.attention import by_head
from vllm_models.sparse.cache import PagedCache
from vllm_models.sparse.indexer import Compressor, TopEntries, head_norm, positive

_SPARSE = "compressed_sparse_attention"


class GatedCompressor(nn.Module):
    """Each layer's kind has its own ratio, and the sparse kind's groups overlap."""

    def __init__(self, config: Any, kind: str, dim: int, rope: Rope, attended: bool) -> None:
        super().__init__()
        overlap = kind == _SPARSE
        sources = dict.fromkeys(("kv_proj", "gate_proj"), dim * (1 + overlap))
        self.kv_gate_proj = Linear(config.hidden_size, sources)
        self.kv_norm = RMSNorm(dim, config.rms_norm_eps)
        self.keys = Compressor(
            dim,
            config.compress_rates[kind],
            bias="position_bias",
            overlap=overlap,
            norm=self.kv_norm,
            rope=rope,
            trailing=True,
            window=config.sliding_window,
            attended=attended,
        )

    def write(self, x: Tensor, batch: Batch) -> None:
        self.keys(self.kv_gate_proj(x), batch)


class CompressedIndexer(GatedCompressor):
    def __init__(self, config: Any, rope: Rope) -> None:
        heads, dim = positive(config, "index_n_heads"), positive(config, "index_head_dim")
        super().__init__(config, _SPARSE, dim, rope, attended=False)
        self.q_b_proj = Linear(config.q_lora_rank, heads * dim)
        self.scorer = nn.ModuleDict({"weights_proj": Linear(config.hidden_size, heads)})
        self.top = TopEntries(self.keys, heads, positive(config, "index_topk"))

    def forward(self, x: Tensor, low_rank: Tensor, batch: Batch) -> Tensor:
        self.write(x, batch)
        return self.top(self.q_b_proj(low_rank), self.scorer["weights_proj"](x), batch)


class CompressedAttention(Layer):
    """All heads share one key, which is their value too. RoPE is undone on the results.

    Each group of heads then goes through its own rows of `narrow`. The caller keeps that and
    `norm`, and makes them first. Ranks shard the groups.
    """

    parallel = True
    _own_heads: Shard | None = None

    def __init__(
        self, config: Any, rope: Rope, norm: RMSNorm, narrow: Linear, keys: Compressor | None
    ) -> None:
        super().__init__()
        self.heads, self.dim, self.rope = config.num_attention_heads, config.head_dim, rope
        self._others = norm, narrow, keys  # In a tuple, to be no submodules.
        self.input_part = Part(config.o_groups, narrow.in_features)
        self.output_part = Part(config.o_groups, config.o_lora_rank)
        window = positive(config, "sliding_window")
        self.recent = PagedCache(self.dim, window=window, rope=rope, attended=True)

    def outline(self, x: Tensor, *others: Any) -> Tensor:
        return x.new_empty(len(x), self._others[1].outputs)

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        groups, outputs = self.input_part.units, Split((self.output_part,), group)
        self._own_heads = Split((Part(groups, self.heads // groups),), group).shard()
        self.heads = self._own_heads.local_size
        self._others[1].split_outputs(outputs)
        inputs = Split((self.input_part,), group).shard()
        return Sharding(inputs={0: inputs}, output=outputs.shard())

    def bind(self, context: BuildContext, name: str) -> None:
        dim, rope = self.dim, self.rope
        self._prepare = head_norm(context, dim, self._others[0], rope, trailing=True)
        self._undo: HeadNormOp = head_norm(context, dim, None, rope, trailing=True, inverse=True)
        sizes = self.heads, 1, dim, dim**-0.5, context.dtype
        self.op = context.ops.bind(SparseAttentionOp(*sizes, window=self.recent.window or 0))
        room = context.allocate((self.heads,), torch.float32)
        self.sinks = context.expect(f"{name.rpartition('.')[0]}.sinks", room, shard=self._own_heads)

    def prepare(self) -> None:
        narrow = self._others[1]
        self.matrices = narrow.stored.pack(self._by_group)
        del narrow.weights

    refresh = Layer.refresh  # Packing is repeated without it.

    def _by_group(self, weights: Any) -> Tensor:
        """A matmul with the identity gives the weight, however that is stored."""
        norm, narrow, _ = self._others
        identity = torch.eye(narrow.in_features, dtype=norm.weight.dtype, device=norm.weight.device)
        matrix = narrow.op(identity, weights).unflatten(1, (-1, self.output_part.width))
        return matrix.permute(1, 2, 0).contiguous()

    def forward(self, queries: Tensor, key: Tensor, chosen: Tensor | None, batch: Batch) -> Tensor:
        (norm, _, keys), angles = self._others, (self.recent.weights.rope, batch.positions)
        queries = self._prepare(queries.unflatten(1, (self.heads, -1)), None, *angles)
        recent = self.recent.store(batch, self._prepare(key[:, None], norm.weight, *angles)[:, 0])
        pages = keys.entries.pages(batch) if keys else None
        mixed = self._undo(self.op(queries, None, pages, chosen, recent, self.sinks), None, *angles)
        return by_head(mixed.view(len(mixed), len(self.matrices), -1), self.matrices.mT).flatten(1)


class DeepseekV4Attention(nn.Module):
    def __init__(self, config: Any, kind: str) -> None:
        super().__init__()
        size, dim, rank = config.hidden_size, config.head_dim, config.q_lora_rank
        heads, groups = config.num_attention_heads, positive(config, "o_groups")
        if heads % groups:
            raise CheckpointError(
                f"config.json has {heads} attention heads, which can't form {groups} o_groups."
            )
        compressed = kind != "sliding_attention"
        rope = Rope(config, dim, layer_type="compress" if compressed else "main", interleaved=True)
        self.q_a_proj, self.q_a_norm = Linear(size, rank), RMSNorm(rank, config.rms_norm_eps)
        self.kv_proj, self.kv_norm = Linear(size, dim), RMSNorm(dim, config.rms_norm_eps)
        self.o_a_proj = Linear(heads // groups * dim, groups * config.o_lora_rank)
        self.compressor = GatedCompressor(config, kind, dim, rope, True) if compressed else None
        self.indexed = kind == _SPARSE
        if self.compressor and self.indexed:
            self.compressor.indexer = CompressedIndexer(config, rope)
        keys = self.compressor.keys if self.compressor else None
        self.attn = attn = CompressedAttention(config, rope, self.kv_norm, self.o_a_proj, keys)
        self.q_b_proj = ColumnParallelLinear(rank, heads * dim, parts=[attn.input_part])
        self.o_proj = RowParallelLinear(self.o_a_proj.outputs, size, parts=[attn.output_part])

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        low_rank, chosen = self.q_a_norm(self.q_a_proj(x))[0], None
        queries, key = self.q_b_proj(low_rank), self.kv_proj(x)
        if self.compressor:
            self.compressor.write(x, batch)
            if self.indexed:
                chosen = self.compressor.get_submodule("indexer")(x, low_rank, batch)
        return self.attn(queries, key, chosen, batch)


class SoftplusRouter(Router):
    """See `SoftplusRouteOp`. If it has a `vocabulary`, a stored table gives each id's experts."""

    def __init__(self, size: int, routing: Routing, vocabulary: int = 0) -> None:
        super().__init__(size, routing)
        self.vocabulary = vocabulary

    def bind(self, context: BuildContext, name: str) -> None:
        routing, self._name = self.routing, name
        op = SoftplusRouteOp(self.size, routing, context.dtype, bool(self.vocabulary))
        self._route = context.ops.bind(op)
        room = context.allocate((routing.experts, self.size))
        self.weight = context.expect(f"{name}.weight", room)
        if self.vocabulary:
            room = context.allocate((self.vocabulary, routing.top_k), torch.int32)
            self.guide = context.expect(f"{name}.tid2eid", room, is_gain=True)
        else:
            room = context.allocate((routing.experts,), torch.float32)
            self.guide = context.expect(f"{name}.e_score_correction_bias", room)

    def refresh(self) -> None:
        if self.vocabulary and not ((self.guide >= 0) & (self.guide < self.routing.experts)).all():
            raise CheckpointError(
                f"{self._name}.tid2eid names experts besides the {self.routing.experts} in "
                "config.json. Check that it belongs to these weights."
            )

    prepare = refresh

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._route(x, self.weight, self.guide, batch.token_ids, batch.count)


class DeepseekV4(DecoderLM):
    renames: ClassVar = {  # From the published names to Transformers', but for `o_proj`.
        r"^(model\.)?embed\.": "embed_tokens.",
        r"^head\.": "lm_head.",
        r"^(?=embed_tokens|layers|norm|hc_head|mtp)": "model.",
        r"hc_head(_|\.hc_)": "hc_head.",
        r"\.scale$(?<!_hc\.scale)(?<!hc_head\.scale)": ".weight_scale_inv",
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.attn_sink$": ".sinks",
        r"(?<=self_attn)\.indexer\.(compressor\.)?": ".compressor.indexer.",
        r"(?<=indexer)\.weights_proj\.": ".scorer.weights_proj.",
        r"(self_attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
        r"\.ape$": ".position_bias",
        r"\.q_norm\.": ".q_a_norm.",
        r"\.(wo_b|o_b_proj)\.": ".o_proj.",
        r"\.w(q_a|q_b|kv|gate|o_a)\.": r".\1_proj.",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        r"(?<=shared_experts)\.w1\.": ".gate_proj.",
        r"(?<=shared_experts)\.w2\.": ".down_proj.",
        r"(?<=shared_experts)\.w3\.": ".up_proj.",
    }
    ignored = (*DecoderLM.ignored, r"^model\.mtp\.")
    fixed_options: ClassVar = (
        DecoderLM.fixed_options
        | LIMITED_SWIGLU
        | {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True}
        | {"n_shared_experts": 1, "num_key_value_heads": 1}
        | {"attention_bias": False, "mlp_bias": False}
    )

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        ends = {"hc_head": HyperMix(config, final=True), "norm": self.model.norm}
        self.model = HyperDecoder(self.model, config.hc_mult, **ends)  # type: ignore[assignment]

    def make_layer(self, index: int) -> nn.Module:
        attention = DeepseekV4Attention(self.config, self.config.layer_types[index])
        return HyperLayer(self.config, attention, self.make_mlp(index), self.make_norm)

    def make_mlp(self, index: int) -> nn.Module:
        config, size, inner = (
            self.config,
            self.config.hidden_size,
            self.config.moe_intermediate_size,
        )
        count, top_k = config.n_routed_experts, config.num_experts_per_tok
        scale, hashed = config.routed_scaling_factor, config.mlp_layer_types[index] == "hash_moe"
        routing = Routing(experts=count, top_k=top_k, normalize=True, scale=scale)
        experts = Experts(count, top_k, size, inner, "limited_swiglu", ("w1", "w3", "w2"))
        return DeepseekMoE(
            SoftplusRouter(size, routing, config.vocab_size if hashed else 0),
            experts,
            GatedMLP(size, inner, "limited_swiglu", reduced_by=experts),
        )
