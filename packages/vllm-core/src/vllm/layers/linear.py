"""Linear layers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm.exceptions import CheckpointError
from vllm.layers.base import BuildContext, Layer
from vllm.layers.linear_weights import LinearWeights
from vllm.ops.dense import ACTIVATIONS, ActivatedLinearOp, ActivationOp, LinearOp
from vllm.ops.scheme import QuantScheme
from vllm.sharding.split import Shard, Split
from vllm.weights.quantization import Role

# What Transformers' configs call them.
_ACTIVATION_ALIASES = {"swish": "silu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"
)


class Linear(Layer):
    """`x @ weight.T + bias`, then an optional activation.

    A mapping for `out_features` merges sibling modules of the checkpoint, such as
    `{"gate_proj": n, "up_proj": n}`. If `gated`, the first half's activation multiplies the second.
    `transposed` says that the checkpoint stores [in, out]. `transform` is applied once to each
    loaded tensor, along whose first axis the outputs lie. The weight stays quantized only if it
    just moves rows. The merged modules in `unbiased` have no bias in the checkpoint.

    Every rank keeps all of it: see `ColumnParallelLinear` and `RowParallelLinear`.
    """

    role: ClassVar[Role] = "linear"
    # What this rank keeps of the stored weight, if not all.
    rows: Shard | None = None
    columns: Shard | None = None
    # If LoRA is on, it is called in place of the op, to add each token's delta.
    adapter: Callable[[Tensor], Tensor] | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, int],
        bias: bool = False,
        *,
        activation: str | None = None,
        gated: bool = False,
        transposed: bool = False,
        unbiased: Sequence[str] = (),
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.has_bias = in_features, out_features, bias
        self.activation = None if activation is None and not gated else activation_name(activation)
        self.gated, self.transposed, self.transform = gated, transposed, transform
        self.unbiased = unbiased

    def sources(self, name: str) -> dict[str, int]:
        """The checkpoint's modules that the layer at `name` merges, with their outputs."""
        if isinstance(self.out_features, int):
            return {name: self.out_features}
        parent = name[: name.rfind(".") + 1]
        return {parent + source: size for source, size in self.out_features.items()}

    @property
    def outputs(self) -> int:
        """Of the whole matmul, before any activation."""
        return sum(self.sources("").values())

    def outline(self, x: Tensor, *others: object) -> Tensor:
        return x.new_empty(*x.shape[:-1], self.outputs // (2 if self.gated else 1))

    def split_outputs(self, split: Split) -> None:
        """Before `bind`: work out only this rank's shard of the result."""
        self.rows = split.repeated(2 if self.gated else 1).shard()
        if self.transform:  # It would need every row, so the rows are read in its order instead.
            stored = self.transform(torch.arange(self.outputs, device="cpu")[:, None])[:, 0]
            self.rows = Shard.of(self.outputs, self.rows.take(stored).tolist())
            self.transform = None

    def keep_shard(self, context: BuildContext, matrix: LinearWeights, name: str) -> None:
        """Cut the weight down to this rank's part, now that its format is known."""
        if self.rows:
            matrix.keep_outputs(self.rows)

    def bind(self, context: BuildContext, name: str) -> None:
        sources = self.sources(name)
        linear = LinearOp(self.in_features, sum(sources.values()), self.has_bias, context.dtype)
        packed = not self.transform or moves_rows(self.transform, linear.out_features)
        matrix = LinearWeights(context, [sources], linear, self.role, packed)
        self.keep_shard(context, matrix, name)
        linear = context.ops.bind(matrix.op)
        self.op: LinearOp | ActivatedLinearOp = linear
        if self.activation:
            activation = context.ops.bind(ActivationOp(self.activation, self.gated, context.dtype))
            self.op = ActivatedLinearOp(linear, activation)
            if context.config.lora_config is None:  # An adapter's delta goes between the two.
                self.op = context.ops.bind(self.op)
        find_targets = partial(
            matrix.targets, sources, transposed=self.transposed, unbiased=self.unbiased
        )
        self.stored = context.expect_packed(linear.tensors(), find_targets)

    def prepare(self) -> None:
        self.weights = self.stored.pack(self._pack)
        if not self.transform:
            self.stored.unpack = self.op.unpacker(self.weights)

    refresh = Layer.refresh  # Packing is repeated without it.

    def _pack(self, tensors: dict[str, Tensor]) -> Any:
        if transform := self.transform:
            by_row = tensors.keys() - QuantScheme.SHARED
            tensors = tensors | {kind: transform(tensors[kind]) for kind in by_row}
        return self.op.prepare(tensors)

    def forward(self, x: Tensor) -> Tensor:
        return self.adapter(x) if self.adapter else self.op(x, self.weights)


def moves_rows(transform: Callable[[Tensor], Tensor], outputs: int) -> bool:
    numbered = torch.arange(outputs, dtype=torch.float32)[:, None] + 2
    return transform(numbered).sort(dim=0).values.equal(numbered)


def activation_name(configured: str | None) -> str:
    """The key of `ACTIVATIONS` for a config's value."""
    name = _ACTIVATION_ALIASES.get(str(configured), str(configured))
    if name not in ACTIVATIONS:
        known = ", ".join(sorted([*ACTIVATIONS, *_ACTIVATION_ALIASES]))
        raise CheckpointError(
            f"The activation in config.json (usually hidden_act) is {configured!r:.100}, and must "
            f"be one of {known}."
        )
    return name
