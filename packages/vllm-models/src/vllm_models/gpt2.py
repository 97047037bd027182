"""GPT-2."""

from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    Attention,
    Batch,
    CausalLM,
    ColumnParallelLinear,
    Embedding,
    LayerNorm,
    LMHead,
    PositionEmbedding,
    RowParallelLinear,
)

ColumnConv1D = partial(ColumnParallelLinear, bias=True, transposed=True)
RowConv1D = partial(RowParallelLinear, bias=True, transposed=True)


class GPT2Block(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        size, heads = config.n_embd, config.n_head
        inner = config.n_inner or 4 * size
        scale = (size // heads) ** -0.5 if config.scale_attn_weights else 1
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        self.ln_1 = LayerNorm(size, config.layer_norm_epsilon)
        self.attend = Attention(heads, heads, size // heads, scale=scale)
        self.attn = nn.ModuleDict()
        self.attn["c_attn"] = ColumnConv1D(size, 3 * size, heads=self.attend)
        self.attn["c_proj"] = RowConv1D(size, size, heads=self.attend)
        self.ln_2 = LayerNorm(size, config.layer_norm_epsilon)
        up_proj = ColumnConv1D(size, inner, activation=config.activation_function)
        self.mlp = nn.ModuleDict({"c_fc": up_proj, "c_proj": RowConv1D(inner, size)})

    def forward(
        self, x: Tensor, residual: Tensor, batch: Batch, last: bool
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.ln_1(x, residual)
        x = self.attend(self.attn["c_attn"](x), batch)
        if last:
            x, residual = batch.narrow(x, residual)
        x, residual = self.ln_2(self.attn["c_proj"](x), residual)
        return self.mlp["c_proj"](self.mlp["c_fc"](x)), residual


class Transformer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.wte = Embedding(config.vocab_size, config.n_embd)
        self.wpe = PositionEmbedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(GPT2Block(config, index) for index in range(config.n_layer))
        self.ln_f = LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, batch: Batch) -> Tensor:
        x, residual = self.wte(batch.token_ids), self.wpe(batch.positions)
        for number, block in enumerate(self.h, 1):
            x, residual = block(x, residual, batch, last=number == len(self.h))
        return self.ln_f(x, residual)[0]


class GPT2(CausalLM):
    renames: ClassVar = {r"^(?!transformer\.|lm_head\.|score\.)": "transformer."}
    ignored = (r"\.attn\.(masked_)?bias$",)  # The causal mask, in old checkpoints.

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.transformer = Transformer(config)
        self.lm_head = LMHead(self.transformer.wte, tied=config.tie_word_embeddings)

    def forward(self, batch: Batch) -> Tensor:
        return self.transformer(batch)
