"""DeepSeek V3.2: V3, in which an indexer chooses the keys that each token attends to."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api import Batch, LayerNorm, Linear, Rope
from vllm_models.deepseek import DeepseekAttention, DeepseekV3, check_layer_types
from vllm_models.sparse.attention import SparseMLA
from vllm_models.sparse.indexer import Compressor, TopEntries, positive

INDEXED = "indexed_attention", "deepseek_sparse_attention"  # One kind of layer, in `layer_types`.
_KEY_EPS = 1e-6


class Indexer(nn.Module):
    """From a token and its low-rank query to the `top_k` entries of `keys` that it attends to."""

    def __init__(self, config: Any, keys: Compressor, top_k: int) -> None:
        super().__init__()
        size, heads = config.hidden_size, positive(config, "index_n_heads")
        self.wq_b = Linear(positive(config, "q_lora_rank"), heads * keys.dim)
        self.wk, self.k_norm = Linear(size, keys.dim), LayerNorm(keys.dim, _KEY_EPS)
        self.weights_proj = Linear(size, heads)
        self.keys, self.top = keys, TopEntries(keys, heads, top_k)

    def write(self, x: Tensor, batch: Batch) -> None:
        self.keys(self.k_norm(self.wk(x))[0], batch)

    def forward(self, x: Tensor, low_rank: Tensor, batch: Batch) -> Tensor:
        self.write(x, batch)
        return self.top(self.wq_b(low_rank), self.weights_proj(x), batch)


class IndexedAttention(DeepseekAttention):
    """With no `indexer`, it attends to what an earlier layer chose."""

    def __init__(
        self,
        config: Any,
        indexer: Indexer | None,
        kind: Callable[..., SparseMLA] = SparseMLA,
        **options: Any,
    ) -> None:
        super().__init__(config, kind, **options)
        self.indexer = indexer

    def attend(self, x: Tensor, batch: Batch, chosen: Tensor | None) -> tuple[Tensor, Any]:
        """Also returns what it attended to."""
        low_rank = self.q_a_layernorm(self.q_a_proj(x))[0]
        qkv = torch.cat([self.q_b_proj(low_rank), self.kv_a_proj_with_mqa(x)], dim=1)
        if self.indexer:
            chosen = self.indexer(x, low_rank, batch)
        return self.attn(qkv, batch, chosen), chosen

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attend(x, batch, None)[0]


class DeepseekV32(DeepseekV3):
    sparse_options: ClassVar = {
        option: built
        for option, built in DeepseekV3.fixed_options.items()
        if option != "index_topk"
    } | {"mlp_bias": False}
    fixed_options: ClassVar = sparse_options | {"index_topk_freq": 1, "index_topk_pattern": None}
    indexer_rope_interleave = False  # Unless the config says.

    def __init__(self, config: Any) -> None:
        check_layer_types(config, "layer_types", INDEXED)
        super().__init__(config)

    def is_dense(self, index: int) -> bool:
        return self.config.mlp_layer_types[index : index + 1] == ["dense"]

    def make_attention(self, index: int) -> nn.Module:
        config = self.config
        interleaved = getattr(config, "indexer_rope_interleave", self.indexer_rope_interleave)
        rope = Rope(config, config.qk_rope_head_dim, interleaved=interleaved)
        keys = Compressor(positive(config, "index_head_dim"), rope=rope)
        return IndexedAttention(config, Indexer(config, keys, positive(config, "index_topk")))
