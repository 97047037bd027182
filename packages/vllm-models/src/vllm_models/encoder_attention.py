"""The attention of image and audio encoders."""

from torch import Tensor

from vllm.api import BuildContext, EncoderAttentionOp, Layer


class EncoderAttention(Layer):
    """Each run of `length` tokens attends to all of itself."""

    def __init__(self, heads: int, head_dim: int, scale: float | None = None) -> None:
        super().__init__()
        self.sizes = heads, head_dim, scale or head_dim**-0.5

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(EncoderAttentionOp(*self.sizes, context.dtype))

    def forward(self, qkv: Tensor, length: int, mask: Tensor | None = None) -> Tensor:
        """`qkv` is [..., tokens, 3 * features], and `mask` is [runs, 1, 1, length]."""
        query, key, value = qkv.reshape(-1, length, qkv.shape[-1]).chunk(3, dim=2)
        return self.op(query, key, value, mask).reshape(*qkv.shape[:-1], -1)
