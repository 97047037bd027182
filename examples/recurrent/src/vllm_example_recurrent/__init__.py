"""LFM2: a decoder in which a gated convolution takes attention's place in most layers."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api.models import (
    AttentionStyle,
    Batch,
    BuildContext,
    ColumnParallelLinear,
    DecoderLM,
    Recurrent,
    RMSNorm,
    RowParallelLinear,
    StateSpec,
)


class CausalConvolution(Recurrent):
    """Mixes each channel with its last `width - 1` values, which are a sequence's state."""

    parallel = True
    featurewise = (0,)  # Channels don't mix, so ranks may shard those of argument 0.

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.channels, self.width = channels, width

    def bind(self, context: BuildContext, name: str) -> None:
        self.spec = StateSpec((self.width - 1, self.channels), context.dtype)
        self.weight = context.allocate((self.channels, 1, self.width))
        context.expect(f"{name}.weight", self.weight, shard=self.channel_shard)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.states is not None
        out = torch.zeros_like(x)  # [tokens, channels]
        for tokens, before, after in batch.states.pieces(self.state):
            count = tokens.stop - tokens.start
            history = torch.cat([before, x[tokens]])  # [width - 1 + count, channels]
            for tap in range(self.width):
                out[tokens] += history[tap : tap + count] * self.weight[:, 0, tap]
            after.copy_(history[count:])
        return out


class GatedConvolution(nn.Module):
    """As with `SelfAttention`, the decoder layer applies `o_proj`."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.in_proj = ColumnParallelLinear(size, 3 * size, chunks=3)
        self.conv = CausalConvolution(size, width)
        self.o_proj = RowParallelLinear(size, size)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        input_gate, output_gate, x = self.in_proj(x).chunk(3, dim=-1)
        return output_gate * self.conv(input_gate * x, batch)


class Lfm2(DecoderLM):
    fixed_options: ClassVar = {"conv_bias": False, "block_auto_adjust_ff_dim": False}
    renames: ClassVar = {
        r"(?<=\d)\.conv\.": ".self_attn.",
        r"\.out_proj": ".o_proj",
        r"\.([qk])_layernorm": r".\1_norm",
        r"\.operator_norm": ".input_layernorm",
        r"\.ffn_norm": ".post_attention_layernorm",
        r"\.feed_forward\.w1": ".mlp.gate_proj",
        r"\.feed_forward\.w2": ".mlp.down_proj",
        r"\.feed_forward\.w3": ".mlp.up_proj",
        r"\.embedding_norm": ".norm",
    }

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"rms_norm_eps": values.get("norm_eps", 1e-5), "hidden_act": "silu"}

    def style(self, index: int) -> AttentionStyle:
        return AttentionStyle(qk_norm=RMSNorm)

    def make_attention(self, index: int) -> nn.Module:
        if self.config.layer_types[index] == "conv":
            return GatedConvolution(self.config.hidden_size, self.config.conv_L_cache)
        return super().make_attention(index)
