"""BERT, and RoBERTa and XLM-RoBERTa, whose positions start later."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api import (
    Attention,
    Batch,
    CausalLM,
    ColumnParallelLinear,
    Embedding,
    LayerNorm,
    PositionEmbedding,
    RowParallelLinear,
)


class BertOutput(nn.Module):
    def __init__(self, inputs: int, config: Any, heads: Attention | None = None) -> None:
        super().__init__()
        self.dense = RowParallelLinear(inputs, config.hidden_size, bias=True, heads=heads)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(x), residual)[0]


class BertLayer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, heads = config.hidden_size, config.num_attention_heads
        self.attend = Attention(heads, heads, size // heads, bidirectional=True)
        outputs = dict.fromkeys(("query", "key", "value"), size)
        qkv = ColumnParallelLinear(size, outputs, bias=True, heads=self.attend)
        self.attention: Any = nn.ModuleDict(
            {"self": nn.ModuleDict({"qkv": qkv}), "output": BertOutput(size, config, self.attend)}
        )
        inner = config.intermediate_size
        up_proj = ColumnParallelLinear(size, inner, bias=True, activation=config.hidden_act)
        self.intermediate = nn.ModuleDict({"dense": up_proj})
        self.output = BertOutput(inner, config)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.attention["output"](self.attend(self.attention["self"]["qkv"](x), batch), x)
        return self.output(self.intermediate["dense"](x), x)


class Embeddings(nn.Module):
    def __init__(self, config: Any, offset: int) -> None:
        super().__init__()
        size = config.hidden_size
        self.word_embeddings = Embedding(config.vocab_size, size)
        self.position_embeddings = PositionEmbedding(config.max_position_embeddings, size, offset)
        self.token_type_embeddings = Embedding(config.type_vocab_size, size)
        self.LayerNorm = LayerNorm(size, config.layer_norm_eps)

    def forward(self, batch: Batch) -> Tensor:
        types = batch.token_types
        types = torch.zeros_like(batch.positions) if types is None else types
        x = self.word_embeddings(batch.token_ids) + self.token_type_embeddings(types)
        return self.LayerNorm(x, self.position_embeddings(batch.positions))[0]


class Bert(CausalLM):
    is_encoder = True
    renames: ClassVar = {
        r"^(bert|roberta)\.": "",
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
        r"^classifier\.dense\.": "pooler.dense.",  # RoBERTa's head is BERT's, by other names.
        r"^classifier\.out_proj\.": "classifier.",
    }
    ignored: tuple[str, ...] = (r"^(cls|lm_head|unused)\.", r"\.(position|token_type)_ids$")
    fixed_options: ClassVar = {"position_embedding_type": "absolute", "is_decoder": False}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config, getattr(config, "position_offset", 0))
        layers = nn.ModuleList(BertLayer(config) for _ in range(config.num_hidden_layers))
        self.encoder: Any = nn.ModuleDict({"layer": layers})
        self.lm_head, self._size = nn.Identity(), config.hidden_size

    def replace_head(self, labels: int | None) -> None:
        if labels:
            self.pooler = nn.ModuleDict({"dense": nn.Linear(self._size, self._size)})
            self.classifier = nn.Linear(self._size, labels)
        else:
            self.ignored += (r"^(pooler|classifier)\.",)

    def classify(self, pooled: Tensor) -> Tensor:
        return self.classifier(self.pooler["dense"](pooled).tanh())

    def forward(self, batch: Batch) -> Tensor:
        x = self.embeddings(batch)
        for block in self.encoder["layer"]:
            x = block(x, batch)
        return x


class Roberta(Bert):
    # Some classifiers' checkpoints keep a pooler that they don't use.
    renames: ClassVar = {r"^roberta\.pooler\.": "unused.", **Bert.renames}

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Positions count from after the padding token's id."""
        offset = values.get("pad_token_id", 1) + 1
        positions = values.get("max_position_embeddings", 512) - offset
        return values | {"position_offset": offset, "max_position_embeddings": positions}
