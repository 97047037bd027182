"""The blocks of a pre-norm decoder, under the names that most checkpoints give them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from vllm.exceptions import CheckpointError
from vllm.layers.attention import Attention
from vllm.layers.batch import Batch
from vllm.layers.embedding import Embedding, LMHead
from vllm.layers.experts import Experts, Router
from vllm.layers.model import CausalLM
from vllm.layers.norm import RMSNorm
from vllm.layers.parallel import ColumnParallelLinear, RowParallelLinear
from vllm.layers.rope import Rope


@dataclass(frozen=True, kw_only=True)
class AttentionStyle:
    """The ways in which one family's `SelfAttention` differs from another's."""

    qkv_bias: bool = False
    output_bias: bool = False
    # Q, K and V are stored as three matrices; as one, in that order; or as one in which each KV
    # head's queries come before its key and its value.
    storage: Literal["apart", "merged", "by KV head"] = "apart"
    qk_norm: Callable[[int, float], RMSNorm] | None = None
    rope: Callable[[Any, int], Rope] | None = Rope
    window: int | None = None


class SelfAttention(nn.Module):
    """`options` are for `kind`. The caller applies `o_proj`, to the tokens that it wants."""

    def __init__(
        self,
        config: Any,
        style: AttentionStyle,
        kind: Callable[..., Attention] = Attention,
        **options: Any,
    ) -> None:
        super().__init__()
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        if style.qk_norm:
            self.q_norm: nn.Module = style.qk_norm(dim, config.rms_norm_eps)
            self.k_norm: nn.Module = style.qk_norm(dim, config.rms_norm_eps)
            options["qk_norms"] = self.q_norm, self.k_norm
        rope = style.rope(config, dim) if style.rope else None
        attn = kind(heads, kv_heads, dim, window=style.window, rope=rope, **options)

        widths = map(math.prod, attn.input_parts())
        sources = dict(zip(("q_proj", "k_proj", "v_proj"), widths, strict=True))
        outputs = sources if style.storage == "apart" else sum(sources.values())
        regroup = partial(_regroup, heads, kv_heads) if style.storage == "by KV head" else None
        size = config.hidden_size
        self.qkv_proj = ColumnParallelLinear(
            size, outputs, style.qkv_bias, heads=attn, transform=regroup
        )
        self.o_proj = RowParallelLinear(heads * dim, size, style.output_bias, heads=attn)
        self.attn = attn

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn(self.qkv_proj(x), batch)


def _regroup(heads: int, kv_heads: int, stored: Tensor) -> Tensor:
    group = heads // kv_heads
    parts = stored.unflatten(0, (kv_heads, group + 2, -1)).split([group, 1, 1], dim=1)
    return torch.cat([part.flatten(0, 2) for part in parts])


class GatedMLP(nn.Module):
    """If `merged`, the checkpoint has one `gate_up_proj` in place of `gate_proj` and `up_proj`.

    A shared expert may leave its all-reduce to the experts `reduced_by`, whose addend it is.
    """

    def __init__(
        self,
        size: int,
        inner: int,
        activation: str,
        bias: bool = False,
        merged: bool = False,
        reduced_by: Experts | None = None,
    ) -> None:
        super().__init__()
        outputs = 2 * inner if merged else {"gate_proj": inner, "up_proj": inner}
        self.gate_up_proj = ColumnParallelLinear(
            size, outputs, bias, activation=activation, gated=True
        )
        self.down_proj = RowParallelLinear(inner, size, bias, reduced_by=reduced_by)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj(self.gate_up_proj(x))


class SparseMLP(nn.Module):
    """A mixture of experts."""

    def __init__(self, router: Router, experts: Experts) -> None:
        super().__init__()
        self.gate, self.experts = router, experts

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, *self.gate(x, batch))


class DecoderLayer(nn.Module):
    """Each norm first adds its input to the residual stream, so a layer returns both."""

    def __init__(self, attention: Any, mlp: nn.Module, make_norm: Callable[[], RMSNorm]) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = make_norm(), attention
        self.post_attention_layernorm, self.mlp = make_norm(), mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, last: bool
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.input_layernorm(x, residual)
        x = self.self_attn(x, batch)
        if last:
            x, stream = batch.narrow(x, stream)
        return self.finish(self.self_attn.o_proj(x), stream, batch)

    def finish(self, x: Tensor, stream: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """From attention's result to what the next norm adds up."""
        x, stream = self.post_attention_layernorm(x, stream)
        return self.mlp(x, batch), stream


class Decoder(nn.Module):
    narrows = True  # Whether its last layer drops the tokens whose logits nobody wants.

    def __init__(self, embedding: Embedding, layers: Iterable[nn.Module], norm: RMSNorm) -> None:
        super().__init__()
        self.embed_tokens, self.layers, self.norm = embedding, nn.ModuleList(layers), norm

    def forward(self, batch: Batch) -> Tensor:
        x, residual = batch.embed(self.embed_tokens), None
        for number, layer in enumerate(self.layers, 1):
            x, residual = layer(
                x, residual, batch, last=number == len(self.layers) and self.narrows
            )
        return self.norm(x, residual)[0]


class DecoderLM(CausalLM):
    """A whole model, with RMSNorm, RoPE, GQA and a gated MLP.

    A family overrides the methods that make the parts in which it differs.
    """

    renames: ClassVar = {r"^(?=embed_tokens|layers|norm)": "model."}
    ignored: tuple[str, ...] = (r"\.rotary_emb\.",)
    fixed_options: ClassVar[dict[str, Any]] = {
        "is_causal": True,
        "use_bidirectional_attention": False,
    }

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.config = config
        layers = map(self.make_layer, range(config.num_hidden_layers))
        self.model = Decoder(self.make_embedding(), layers, self.make_norm())
        self.lm_head = LMHead(self.model.embed_tokens, tied=config.tie_word_embeddings)

    def make_embedding(self) -> Embedding:
        return Embedding(self.config.vocab_size, self.config.hidden_size)

    def make_layer(self, index: int) -> nn.Module:
        return DecoderLayer(self.make_attention(index), self.make_mlp(index), self.make_norm)

    def make_norm(self) -> RMSNorm:
        return RMSNorm(self.config.hidden_size, self.config.rms_norm_eps)

    def make_attention(self, index: int) -> nn.Module:
        return SelfAttention(self.config, self.style(index))

    def style(self, index: int) -> AttentionStyle:
        bias = getattr(self.config, "attention_bias", False)
        return AttentionStyle(qkv_bias=bias, output_bias=bias)

    def make_mlp(self, index: int) -> nn.Module:
        config, bias = self.config, getattr(self.config, "mlp_bias", False)
        return GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act, bias)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)


def layer_window(config: Any, index: int) -> int | None:
    """The config's sliding window, unless it lists this layer as one with none."""
    types = getattr(config, "layer_types", None)
    kind = types[index] if types else "sliding_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise CheckpointError(f"config.json has {kind!r} in layer_types, which isn't implemented.")
    return config.sliding_window if kind == "sliding_attention" else None
