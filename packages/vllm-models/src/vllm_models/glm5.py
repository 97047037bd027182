"""GLM-5, which is DeepSeek V3.2 with shared indexers, and the hybrid that follows it."""

from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import Batch, CheckpointError, Decoder, DecoderLayer, Linear
from vllm_models.deepseek import LIMITED_SWIGLU, DeepseekV3, NoRope, check_layer_types
from vllm_models.deepseek_v32 import INDEXED, DeepseekV32, IndexedAttention, Indexer
from vllm_models.hyper import HyperDecoder, HyperLayer
from vllm_models.kda import KimiDeltaAttention
from vllm_models.sparse.attention import SparseMLA
from vllm_models.sparse.indexer import Compressor, positive
from vllm_models.text_half import TextHalf, text_config


class SharingLayer(DecoderLayer):
    """It takes and returns the latest indexer's choice too."""

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None, chosen: Tensor | None, batch: Batch, last: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        x, stream = self.input_layernorm(x, residual)
        x, chosen = self.self_attn.attend(x, batch, chosen)
        if last:
            x, stream = batch.narrow(x, stream)
        return *self.finish(self.self_attn.o_proj(x), stream, batch), chosen


class SharingDecoder(Decoder):
    def forward(self, batch: Batch) -> Tensor:
        x, residual, chosen = batch.embed(self.embed_tokens), None, None
        for number, layer in enumerate(self.layers, 1):
            last = number == len(self.layers) and self.narrows
            x, residual, chosen = layer(x, residual, chosen, batch, last)
        return self.norm(x, residual)[0]


class GlmMoeDsa(DeepseekV32):
    fixed_options: ClassVar = DeepseekV32.sparse_options
    indexer_rope_interleave = True

    def __init__(self, config: Any) -> None:
        check_layer_types(config, "indexer_types", ("full", "shared"))
        if config.indexer_types[0] == "shared":
            raise CheckpointError(
                "config.json starts indexer_types with 'shared', but the first layer has no "
                "earlier indexer to share."
            )
        super().__init__(config)
        self.model = SharingDecoder(self.model.embed_tokens, self.model.layers, self.model.norm)

    def make_layer(self, index: int) -> nn.Module:
        config = self.config
        if index >= config.num_hidden_layers:  # One that drafts tokens has its own indexer.
            return super().make_layer(index)
        shares = config.indexer_types[index] == "shared"
        attention = IndexedAttention(config, None) if shares else self.make_attention(index)
        if shares:
            self.ignored += (rf"^model\.layers\.{index}\.self_attn\.indexer\.",)
        return SharingLayer(attention, self.make_mlp(index), self.make_norm)


class PoolingIndexer(Indexer):
    """It chooses groups of tokens, each of which has one key."""

    def __init__(self, config: Any) -> None:
        dim, ratio = positive(config, "index_head_dim"), positive(config, "index_kpool")
        keys = Compressor(dim, ratio, bias="index_kpool_compress_ape")
        super().__init__(config, keys, positive(config, "index_topk") // ratio)
        self.index_kpool_compress_gate = Linear(config.hidden_size, dim)

    def write(self, x: Tensor, batch: Batch) -> None:
        self.keys(self.k_norm(self.wk(x))[0], batch, self.index_kpool_compress_gate(x))


class _MeanOfStreams(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, streams: Tensor) -> tuple[Tensor]:
        return (streams.unflatten(1, (self.count, -1)).mean(1),)


class Glm5Next(TextHalf, DeepseekV3):
    """Kimi Delta Attention, with sparse MLA in every few layers, and hyper-connections."""

    renames: ClassVar = DeepseekV3.renames | {
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        r"\.forget_gate\.": ".",
        r"(?<=index_kpool_compress_gate)$": ".weight",
    }
    fixed_options: ClassVar = (
        DeepseekV32.sparse_options
        | LIMITED_SWIGLU
        | dict.fromkeys(
            ("mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"), True
        )
    )
    activation = "limited_swiglu"

    def __init__(self, config: Any) -> None:
        text = text_config(config)
        check_layer_types(text, "layer_types", ("linear_attention", *INDEXED))
        super().__init__(config)
        ends = {"hc_head": _MeanOfStreams(text.hc_mult), "norm": self.model.norm}
        self.model = HyperDecoder(self.model, text.hc_mult, **ends)  # type: ignore[assignment]
        del self.mtp_renames

    def is_dense(self, index: int) -> bool:
        return self.config.mlp_layer_types[index] == "dense"

    def make_layer(self, index: int) -> nn.Module:
        attention, mlp = self.make_attention(index), self.make_mlp(index)
        return HyperLayer(self.config, attention, mlp, self.make_norm)

    def make_attention(self, index: int) -> nn.Module:
        config = self.config
        if config.layer_types[index] == "linear_attention":
            return KimiDeltaAttention(config, config.linear_lower_bound)
        if (kind := config.indexer_types[index]) != "full":
            raise CheckpointError(
                f"config.json has {kind!r} in indexer_types, which isn't implemented for this "
                "family."
            )
        attention = partial(SparseMLA, span=config.index_kpool)
        options = {"rope": NoRope(0), "eps": config.rms_norm_eps}
        return IndexedAttention(config, PoolingIndexer(config), attention, **options)
