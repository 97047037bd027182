"""OPT. The 350m model normalizes after each half, and projects narrower embeddings."""

from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    CausalLM,
    ColumnParallelLinear,
    Embedding,
    LayerNorm,
    Linear,
    LMHead,
    PositionEmbedding,
    RowParallelLinear,
    SelfAttention,
)


def _norm(config: Any) -> LayerNorm:
    return LayerNorm(config.hidden_size, 1e-5, weight=config.layer_norm_elementwise_affine)


class OPTLayer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, bias = config.hidden_size, config.enable_bias
        style = AttentionStyle(qkv_bias=bias, output_bias=bias, rope=None)
        self.self_attn = SelfAttention(config, style)
        inner, activation = config.ffn_dim, config.activation_function
        self.fc1 = ColumnParallelLinear(size, inner, bias, activation=activation)
        self.fc2 = RowParallelLinear(inner, size, bias)
        self.self_attn_layer_norm, self.final_layer_norm = _norm(config), _norm(config)

    def forward(self, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.self_attn_layer_norm(x, residual)
        attended = self.self_attn.o_proj(self.self_attn(x, batch))
        x, residual = self.final_layer_norm(attended, residual)
        return self.fc2(self.fc1(x)), residual


class PostNormLayer(OPTLayer):
    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        x, _ = self.self_attn_layer_norm(self.self_attn.o_proj(self.self_attn(x, batch)), x)
        return self.final_layer_norm(self.fc2(self.fc1(x)), x)[0]


class OPT(CausalLM):
    renames: ClassVar = {r"^(model\.)?decoder\.": "", r"\.out_proj\.": ".o_proj."}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        size, narrow = config.hidden_size, config.word_embed_proj_dim
        project = Linear if narrow != size else nn.Identity
        self.embed_tokens = Embedding(config.vocab_size, narrow)
        self.embed_positions = PositionEmbedding(config.max_position_embeddings, size, offset=2)
        self.project_in, self.project_out = project(narrow, size), project(size, narrow)
        self.norm_before = config.do_layer_norm_before
        block = OPTLayer if self.norm_before else PostNormLayer
        self.layers = nn.ModuleList(block(config) for _ in range(config.num_hidden_layers))
        has_final_norm = self.norm_before and not config._remove_final_layer_norm
        self.final_layer_norm = _norm(config) if has_final_norm else None
        self.lm_head = LMHead(self.embed_tokens, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        x = self.project_in(self.embed_tokens(batch.token_ids))
        residual = self.embed_positions(batch.positions)
        if self.norm_before:
            for layer in self.layers:
                x, residual = layer(x, residual, batch)
            x = self.final_layer_norm(x, residual)[0] if self.final_layer_norm else x + residual
        else:
            x = x + residual
            for layer in self.layers:
                x = layer(x, batch)
        return self.project_out(x)
