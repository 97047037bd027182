"""ModernBERT: a pre-norm encoder with RoPE, in which most layers see only nearby tokens."""

from collections import OrderedDict
from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    CausalLM,
    DecoderLayer,
    Embedding,
    GatedMLP,
    LayerNorm,
    Rope,
    SelfAttention,
)


class NoNorm(nn.Module):
    """The first layer's, since the embeddings have just had one."""

    def forward(self, x: Tensor, residual: None) -> tuple[Tensor, Tensor]:
        return x, x


class ModernBert(CausalLM):
    is_encoder = True
    renames: ClassVar = {
        r"^model\.": "",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.attn\.Wqkv\.": ".self_attn.qkv_proj.",
        r"\.attn\.Wo\.": ".self_attn.o_proj.",
        r"\.mlp_norm\.": ".post_attention_layernorm.",
        r"\.mlp\.Wi\.": ".mlp.gate_up_proj.",
        r"\.mlp\.Wo\.": ".mlp.down_proj.",
    }
    ignored: tuple[str, ...] = (r"^decoder\.",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.config, self.lm_head = config, nn.Identity()
        embedding = Embedding(config.vocab_size, config.hidden_size)
        self.embeddings = nn.ModuleDict({"tok_embeddings": embedding, "norm": self._norm()})
        self.layers = nn.ModuleList(map(self._layer, range(config.num_hidden_layers)))
        self.final_norm = self._norm()

    def _norm(self) -> LayerNorm:
        return LayerNorm(self.config.hidden_size, self.config.norm_eps, bias=self.config.norm_bias)

    def _layer(self, index: int) -> nn.Module:
        config, layer_type = self.config, self.config.layer_types[index]
        style = AttentionStyle(
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            storage="merged",
            rope=lambda config, dim: Rope(config, dim, layer_type=layer_type),
        )
        radius = config.local_attention // 2 if layer_type == "sliding_attention" else None
        attention = SelfAttention(config, style, bidirectional=True, radius=radius)
        sizes = config.hidden_size, config.intermediate_size
        mlp = GatedMLP(*sizes, config.hidden_activation, config.mlp_bias, merged=True)
        layer: Any = DecoderLayer(attention, mlp, self._norm)
        if index == 0:
            layer.input_layernorm = NoNorm()
        return layer

    def replace_head(self, labels: int | None) -> None:
        if not labels:
            self.ignored += (r"^(head|classifier)\.",)
            return
        from transformers.activations import ACT2FN

        config, size = self.config, self.config.hidden_size
        parts = OrderedDict(
            dense=nn.Linear(size, size, config.classifier_bias),
            activation=ACT2FN[config.classifier_activation],
            norm=nn.LayerNorm(size, config.norm_eps, bias=config.norm_bias),
        )
        self.head, self.classifier = nn.Sequential(parts), nn.Linear(size, labels)

    def replace_head_for_tokens(self, labels: int) -> None:
        self.replace_head(labels)

    def classify(self, pooled: Tensor) -> Tensor:
        return self.classifier(self.head(pooled))

    def forward(self, batch: Batch) -> Tensor:
        x, _ = self.embeddings["norm"](self.embeddings["tok_embeddings"](batch.token_ids))
        residual = None
        for layer in self.layers:
            x, residual = layer(x, residual, batch, last=False)
        return self.final_norm(x, residual)[0]
