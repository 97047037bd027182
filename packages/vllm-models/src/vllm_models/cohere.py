"""Command-R and Command-R+: attention and the MLP side by side, behind one norm."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from vllm.api import Attention, Batch, BuildContext, LayerNorm, RMSNorm, Rope, SelfAttention
from vllm_models.llama import Llama


class NormedAttention(Attention):
    """First applies a LayerNorm to each head's query and key, with gains of that head's own."""

    def __init__(self, eps: float, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self._eps = eps

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        parent = name.rpartition(".")[0]
        self._gains = context.allocate((self.num_heads + self.num_kv_heads, self.head_dim))
        queries, keys = self._gains.split([self.num_heads, self.num_kv_heads])
        context.expect(f"{parent}.q_norm.weight", queries, shard=self.heads)
        context.expect(f"{parent}.k_norm.weight", keys, shard=self.kv_heads)

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        heads = qkv[:, : self._gains.numel()].unflatten(1, self._gains.shape)
        heads.copy_(F.layer_norm(heads.float(), heads.shape[-1:], eps=self._eps) * self._gains)
        return super().forward(qkv, batch)


class CohereLayer(nn.Module):
    def __init__(self, attention: Any, mlp: nn.Module, norm: RMSNorm) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn, self.mlp = norm, attention, mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, last: bool
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.input_layernorm(x, residual)
        attended = self.self_attn(x, batch)
        if last:
            attended, x, stream = batch.narrow(attended, x, stream)
        return self.self_attn.o_proj(attended) + self.mlp(x, batch), stream


class Cohere(Llama):
    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The first releases give their whole length only as `model_max_length`."""
        length = max(
            values.get(key) or 0 for key in ("max_position_embeddings", "model_max_length")
        )
        return values | {"max_position_embeddings": length} if length else values

    def make_layer(self, index: int) -> nn.Module:
        return CohereLayer(self.make_attention(index), self.make_mlp(index), self.make_norm())

    def make_norm(self) -> RMSNorm:
        return LayerNorm(self.config.hidden_size, self.config.layer_norm_eps, bias=False)

    def make_attention(self, index: int) -> nn.Module:
        style = replace(self.style(index), rope=partial(Rope, interleaved=True))
        normed = partial(NormedAttention, self.config.layer_norm_eps)
        return SelfAttention(self.config, style, normed if self.config.use_qk_norm else Attention)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden * self.config.logit_scale)
