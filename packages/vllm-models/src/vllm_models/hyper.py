"""Hyper-connections: the layers around each block, and a decoder with several residual streams."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vllm.api import (
    Batch,
    BuildContext,
    Decoder,
    HeadNormOp,
    HyperGateOp,
    HyperJoinOp,
    HyperMixOp,
    Layer,
    Linear,
    RMSNorm,
)


class _OnStreams(Layer):
    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.count, self.size = count, size


class HyperJoin(_OnStreams):
    """See `HyperJoinOp`."""

    def outline(self, x: Tensor, *others: Any) -> Tensor:
        return torch.empty_like(others[0])

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(HyperJoinOp(self.count, self.size, context.dtype))

    def forward(
        self, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor | None = None
    ) -> Tensor:
        return self.op(x, streams, post, comb)


class HyperMix(_OnStreams):
    """See `HyperMixOp`. The one that is `final` only merges the streams."""

    def __init__(self, config: Any, final: bool = False) -> None:
        super().__init__(config.hc_mult, config.hidden_size)
        self.iterations = 0 if final else max(1, config.hc_sinkhorn_iters)
        self.eps, self.norm_eps = config.hc_eps, config.rms_norm_eps

    def outline(self, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        shapes = (self.size,), (self.count,), (self.count, self.count)
        return tuple(x.new_empty(len(x), *shape) for shape in shapes)

    def bind(self, context: BuildContext, name: str) -> None:
        n, settings = self.count, (self.iterations, self.eps, self.norm_eps, context.dtype)
        self.op = context.ops.bind(HyperMixOp(n, self.size, *settings))
        logits, kinds = (n * (2 + n), 3) if self.iterations else (n, 1)
        shapes = {"fn": (logits, n * self.size), "base": (logits,), "scale": (kinds,)}
        self.weights = [
            context.expect(f"{name}.{kind}", context.allocate(shape, torch.float32))
            for kind, shape in shapes.items()
        ]

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.op(streams, *self.weights)


class HyperLayer(nn.Module):
    """A pre-norm decoder layer with manifold-constrained hyper-connections (mHC)."""

    def __init__(
        self, config: Any, attention: Any, mlp: nn.Module, make_norm: Callable[[], RMSNorm]
    ) -> None:
        super().__init__()
        self.attn_hc, self.input_layernorm, self.self_attn = (
            HyperMix(config),
            make_norm(),
            attention,
        )
        self.ffn_hc, self.post_attention_layernorm, self.mlp = HyperMix(config), make_norm(), mlp
        self.join = HyperJoin(config.hc_mult, config.hidden_size)

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        x, *shares = self.attn_hc(streams)
        x = self.self_attn(self.input_layernorm(x)[0], batch)
        streams = self.join(self.self_attn.o_proj(x), streams, *shares)
        x, *shares = self.ffn_hc(streams)
        return self.join(self.mlp(self.post_attention_layernorm(x)[0], batch), streams, *shares)


class StreamNorm(_OnStreams):
    """An RMSNorm of each stream, times `scale`. The checkpoint stores the gains less one."""

    def __init__(self, count: int, size: int, eps: float, scale: float = 1) -> None:
        super().__init__(count, size)
        self.eps, self.scale = eps, scale

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(HeadNormOp(self.size, context.dtype, self.eps))
        room = context.allocate((self.count * self.size,), torch.float32)
        context.expect(f"{name}.weight", room, adjust=lambda gains: gains.add_(1).mul_(self.scale))
        self.weight = room.view(self.count, self.size)

    def forward(self, streams: Tensor) -> Tensor:
        return self.op(streams.unflatten(1, (self.count, -1)), self.weight).flatten(1)


class _HyperGate(_OnStreams):
    def outline(self, x: Tensor, *others: Any) -> Tensor:
        return x.new_empty(len(x), self.size)

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(HyperGateOp(self.count, self.size, context.dtype))

    def forward(self, streams: Tensor, gates: Tensor) -> Tensor:
        return self.op(streams, gates)


class GatedResidual(nn.Module):
    """Qwen's kind. A block reads the gated mean of the normalized streams, which never mix.

    Returns that, and unless it is `final`, the `post` of `HyperJoinOp`. All that read the norm
    would divide by the number of streams, so it does that itself.
    """

    def __init__(self, config: Any, final: bool = False) -> None:
        super().__init__()
        count, size, rank = config.hc_count, config.hidden_size, config.hc_lowrank
        self.hc_norm = StreamNorm(count, size, config.rms_norm_eps, 1 / count)
        self.input_mix_weight_down = Linear(count * size, rank, activation="silu")
        self.input_mix_weight_up = Linear(rank, count * size)
        self.block_inject_weight = None if final else Linear(count * size, count)
        self.mean = _HyperGate(count, size)

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor | None]:
        normed, inject = self.hc_norm(streams), self.block_inject_weight
        gates = self.input_mix_weight_up(self.input_mix_weight_down(normed))
        return self.mean(normed, gates), inject(normed) if inject else None


class HyperDecoder(nn.Module):
    """Takes over a decoder's embedding and layers. Each stream starts as the embedding.

    `ends` are applied in turn to the last layer's streams, and each returns its result first.
    """

    def __init__(self, plain: Decoder, count: int, **ends: nn.Module) -> None:
        super().__init__()
        self.embed_tokens, self.layers = plain.embed_tokens, plain.layers
        self.count, self._ends = count, list(ends)
        for name, module in ends.items():
            self.add_module(name, module)

    def forward(self, batch: Batch) -> Tensor:
        x = batch.embed(self.embed_tokens).repeat(1, self.count)
        for layer in self.layers:
            x = layer(x, batch)
        for name in self._ends:
            x = self.get_submodule(name)(x)[0]
        return x
