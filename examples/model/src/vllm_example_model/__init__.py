"""StarCoder2. Modules are named as in the checkpoint, and the engine loads and shards them."""

from typing import Any

from torch import Tensor, nn

from vllm.api.models import (
    Attention,
    Batch,
    CausalLM,
    ColumnParallelLinear,
    Embedding,
    LayerNorm,
    LMHead,
    Rope,
    RowParallelLinear,
)


class SelfAttention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        size, bias = config.hidden_size, config.use_bias
        dim = getattr(config, "head_dim", None) or size // heads
        rope = Rope(config, dim)
        self.attn = Attention(heads, kv_heads, dim, rope=rope, window=config.sliding_window)
        # Three of the checkpoint's matrices are fused into one.
        outputs = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        self.qkv_proj = ColumnParallelLinear(size, outputs, bias, heads=self.attn)
        self.o_proj = RowParallelLinear(heads * dim, size, bias, heads=self.attn)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.o_proj(self.attn(self.qkv_proj(x), batch))


class MLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, inner = config.hidden_size, config.intermediate_size
        self.c_fc = ColumnParallelLinear(size, inner, config.use_bias, activation=config.hidden_act)
        self.c_proj = RowParallelLinear(inner, size, config.use_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.c_fc(x))


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.input_layernorm = LayerNorm(config.hidden_size, config.norm_epsilon)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = LayerNorm(config.hidden_size, config.norm_epsilon)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, stream: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """`x` is [tokens, features]. A norm first adds it to the residual stream."""
        x, stream = self.input_layernorm(x, stream)
        x, stream = self.post_attention_layernorm(self.self_attn(x, batch), stream)
        return self.mlp(x), stream


class Decoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = LayerNorm(config.hidden_size, config.norm_epsilon)

    def forward(self, batch: Batch) -> Tensor:
        x, stream = batch.embed(self.embed_tokens), None
        for block in self.layers:
            x, stream = block(x, stream, batch)
        return self.norm(x, stream)[0]


class Starcoder2(CausalLM):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = Decoder(config)
        self.lm_head = LMHead(self.model.embed_tokens, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)
