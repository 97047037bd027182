"""The layer that audio encoders have had since Whisper's."""

from typing import Any

from torch import Tensor, nn

from vllm.api import LayerNorm, Linear
from vllm_models.encoder_attention import EncoderAttention

EPS = 1e-5


def qkv_projection(size: int, key_bias: bool) -> Linear:
    sizes = dict.fromkeys(("q_proj", "k_proj", "v_proj"), size)
    return Linear(size, sizes, bias=True, unbiased=() if key_bias else ("k_proj",))


class AudioLayer(nn.Module):
    def __init__(self, config: Any, key_bias: bool) -> None:
        super().__init__()
        size, inner = config.d_model, config.encoder_ffn_dim
        heads = config.encoder_attention_heads
        self.attend = EncoderAttention(heads, size // heads)
        self.self_attn_layer_norm, self.final_layer_norm = (
            LayerNorm(size, EPS),
            LayerNorm(size, EPS),
        )
        self.self_attn = nn.ModuleDict(
            {"qkv_proj": qkv_projection(size, key_bias), "out_proj": Linear(size, size, bias=True)}
        )
        self.fc1 = Linear(size, inner, bias=True, activation=config.activation_function)
        self.fc2 = Linear(inner, size, bias=True)

    def forward(
        self, x: Tensor, residual: Tensor | None, length: int, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each run of `length` tokens attends to itself. `mask` is [runs, 1, 1, length]."""
        x, stream = self.self_attn_layer_norm(x, residual)
        x = self.self_attn["out_proj"](self.attend(self.self_attn["qkv_proj"](x), length, mask))
        x, stream = self.final_layer_norm(x, stream)
        return self.fc2(self.fc1(x)), stream
