"""BERT and its relatives: RoBERTa, whose positions start later, DistilBERT and MPNet."""

import math
from collections import OrderedDict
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
    RelativeBias,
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
    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__()
        size, heads = config.hidden_size, config.num_attention_heads
        self.attend = Attention(heads, heads, size // heads, bidirectional=True, **options)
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
        types = getattr(config, "type_vocab_size", 0)
        self.token_type_embeddings = Embedding(types, size) if types else None
        self.LayerNorm = LayerNorm(size, config.layer_norm_eps)

    def forward(self, batch: Batch) -> Tensor:
        x, types = self.word_embeddings(batch.token_ids), batch.token_types
        if self.token_type_embeddings is not None:
            types = torch.zeros_like(batch.positions) if types is None else types
            x = x + self.token_type_embeddings(types)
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
    pooler_activation: ClassVar[type[nn.Module]] = nn.Tanh

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config, getattr(config, "position_offset", 0))
        layers = nn.ModuleList(self.make_layer(config) for _ in range(config.num_hidden_layers))
        self.encoder: Any = nn.ModuleDict({"layer": layers})
        self.lm_head, self._size = nn.Identity(), config.hidden_size

    def make_layer(self, config: Any) -> BertLayer:
        return BertLayer(config)

    def replace_head(self, labels: int | None) -> None:
        if labels:
            dense = nn.Linear(self._size, self._size)
            self.pooler: nn.Module = nn.Sequential(
                OrderedDict(dense=dense, activation=self.pooler_activation())
            )
            self.classifier = nn.Linear(self._size, labels)
        else:
            self.ignored += (r"^(pooler|classifier)\.",)

    def replace_head_for_tokens(self, labels: int) -> None:
        self.pooler, self.classifier = nn.Identity(), nn.Linear(self._size, labels)
        self.ignored += (r"^pooler\.",)

    def classify(self, pooled: Tensor) -> Tensor:
        return self.classifier(self.pooler(pooled))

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


class DistilBert(Bert):
    renames: ClassVar = {
        r"^distilbert\.": "",
        r"^transformer\.": "encoder.",
        r"\.q_lin\.": ".self.query.",
        r"\.k_lin\.": ".self.key.",
        r"\.v_lin\.": ".self.value.",
        r"\.out_lin\.": ".output.dense.",
        r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
        r"\.ffn\.lin1\.": ".intermediate.dense.",
        r"\.ffn\.lin2\.": ".output.dense.",
        r"\.output_layer_norm\.": ".output.LayerNorm.",
        r"^pre_classifier\.": "pooler.dense.",
        r"^vocab_": "lm_head.",
        **Bert.renames,
    }
    pooler_activation = nn.ReLU

    def __init__(self, config: Any) -> None:
        config.intermediate_size, config.hidden_act = config.hidden_dim, config.activation
        config.layer_norm_eps = 1e-12
        super().__init__(config)


class MPNet(Roberta):
    """All layers add one learned bias to their scores, by how far a key is from its query."""

    renames: ClassVar = {
        r"^mpnet\.pooler\.": "unused.",
        r"^mpnet\.": "",
        r"\.attn\.q\.": ".self.query.",
        r"\.attn\.k\.": ".self.key.",
        r"\.attn\.v\.": ".self.value.",
        r"\.attn\.o\.": ".output.dense.",
        r"\.attention\.LayerNorm\.": ".attention.output.LayerNorm.",
        **Bert.renames,
    }
    fixed_options: ClassVar = {"pad_token_id": 1, "relative_attention_num_buckets": 32}

    def __init__(self, config: Any) -> None:
        # In a list until it has its place in the tree.
        self._bias = [RelativeBias(config.num_attention_heads, 32, _buckets(32, 128))]
        super().__init__(config)
        self.encoder["relative_attention_bias"] = self._bias[0]

    def make_layer(self, config: Any) -> BertLayer:
        return BertLayer(config, relative_bias=self._bias[0])


def _buckets(count: int, reach: int) -> list[int]:
    """T5's, for keys from `reach` before a query to as far after it. Each side has half of them.

    The first half of a side's are one distance each, and the rest grow geometrically.
    """
    exact, offsets = count // 4, torch.arange(-reach, reach + 1, device="cpu")
    distances = offsets.abs()
    growth = (distances.clamp(min=exact) / exact).log() / math.log(reach / exact)
    far = (exact + (growth * exact).long()).clamp(max=2 * exact - 1)
    return (torch.where(distances < exact, distances, far) + (offsets > 0) * 2 * exact).tolist()
