"""GPT-NeoX and Pythia."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    ColumnParallelLinear,
    DecoderLayer,
    LayerNorm,
    RMSNorm,
    RowParallelLinear,
)
from vllm_models.llama import Llama


class PlainMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, inner = config.hidden_size, config.intermediate_size
        self.dense_h_to_4h = ColumnParallelLinear(
            size, inner, bias=True, activation=config.hidden_act
        )
        self.dense_4h_to_h = RowParallelLinear(inner, size, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.dense_4h_to_h(self.dense_h_to_4h(x))


class ParallelResidualLayer(DecoderLayer):
    """The MLP reads the stream as it was before attention."""

    def finish(self, x: Tensor, stream: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return x + self.mlp(self.post_attention_layernorm(stream)[0], batch), stream


class GPTNeoX(Llama):
    renames: ClassVar = {
        r"^gpt_neox\.": "model.",
        r"\.embed_in\.": ".embed_tokens.",
        r"\.attention\.": ".self_attn.",
        r"\.query_key_value\.": ".qkv_proj.",
        r"\.dense\.": ".o_proj.",
        r"\.final_layer_norm\.": ".norm.",
        r"^embed_out\.": "lm_head.",
    }
    ignored = (*Llama.ignored, r"\.self_attn\.(masked_)?bias$")  # The causal mask.

    def make_layer(self, index: int) -> nn.Module:
        kind = ParallelResidualLayer if self.config.use_parallel_residual else DecoderLayer
        return kind(self.make_attention(index), PlainMLP(self.config), self.make_norm)

    def make_norm(self) -> RMSNorm:
        return LayerNorm(self.config.hidden_size, self.config.layer_norm_eps)

    def style(self, index: int) -> AttentionStyle:
        return replace(super().style(index), storage="by KV head")
