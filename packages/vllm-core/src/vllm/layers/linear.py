"""Matrix products."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from vllm.exceptions import CheckpointError
from vllm.layers.base import BuildContext, Layer
from vllm.layers.products import Product
from vllm.ops.dense import ACTIVATIONS, ActivatedLinearOp, ActivationOp, LinearOp
from vllm.ops.scheme import QuantScheme
from vllm.sharding.split import Part, Share, Split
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
    just moves rows.
    """

    role: ClassVar[Role] = "linear"
    # What this rank keeps of the stored weight, if not all.
    rows: Share | None = None
    columns: Share | None = None
    _inputs: Split | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, int],
        bias: bool = False,
        *,
        activation: str | None = None,
        gated: bool = False,
        transposed: bool = False,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.has_bias = in_features, out_features, bias
        self.activation = None if activation is None and not gated else activation_name(activation)
        self.gated, self.transposed, self.transform = gated, transposed, transform

    def sources(self, name: str) -> dict[str, int]:
        """The checkpoint's modules that the layer at `name` merges, with their outputs."""
        if isinstance(self.out_features, int):
            return {name: self.out_features}
        parent = name[: name.rfind(".") + 1]
        return {parent + source: size for source, size in self.out_features.items()}

    @property
    def outputs(self) -> int:
        """Of the whole product, before any activation."""
        return sum(self.sources("").values())

    def outline(self, x: Tensor, *others: object) -> Tensor:
        return x.new_empty(*x.shape[:-1], self.outputs // (2 if self.gated else 1))

    def can_split_outputs(self) -> bool:
        whole = isinstance(self.out_features, int)
        return not self.transform or (whole and moves_rows(self.transform, self.outputs))

    def split_outputs(self, split: Split, gather: bool = False) -> None:
        """Work out only this rank's share of the result. With `gather`, get the others' too."""
        self.rows = split.repeated(2 if self.gated else 1).share()
        if self.transform:  # It would need every row, so the rows are read in its order instead.
            stored = self.transform(torch.arange(self.outputs, device="cpu")[:, None])[:, 0]
            self.rows = Share.of(self.outputs, self.rows.take(stored).tolist())
            self.transform = None
        if gather:
            widths = split.widths()
            self.register_forward_hook(lambda _, inputs, out: split.group.all_gather(out, widths))

    def can_split_inputs(self) -> bool:
        return not self.activation and not self.transform

    def split_inputs(self, split: Split, reduce: bool = True) -> None:
        """Take only this rank's share of them. Unless `reduce`, the caller adds up the results."""
        self._inputs, self._reduce = split, reduce

    def bind(self, context: BuildContext, name: str) -> None:
        sources = self.sources(name)
        linear = LinearOp(self.in_features, sum(sources.values()), self.has_bias, context.dtype)
        packed = not self.transform or moves_rows(self.transform, linear.out_features)
        product = Product(context, [sources], linear, self.role, packed)
        if self._inputs:
            self._bind_inputs(context, product, self._inputs, sources)
        if self.rows:
            product.keep_outputs(self.rows)
        linear = context.ops.bind(product.op)
        self.op: LinearOp | ActivatedLinearOp = linear
        if self.activation:
            activation = context.ops.bind(ActivationOp(self.activation, self.gated, context.dtype))
            self.op = ActivatedLinearOp(linear, activation)
            if context.config.lora_config is None:  # An adapter's delta goes between the two.
                self.op = context.ops.bind(self.op)
        self._loaded = {kind: context.allocate(*form) for kind, form in linear.tensors().items()}
        product.expect(sources, self._loaded, self.transposed)

    def prepare(self) -> None:
        if self.transform:
            for kind in self._loaded.keys() - QuantScheme.SHARED:
                self._loaded[kind] = self.transform(self._loaded[kind])
        self.weights = self.op.prepare(self._loaded)
        del self._loaded

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x, self.weights)

    def _bind_inputs(
        self, context: BuildContext, product: Product, split: Split, sources: Mapping[str, int]
    ) -> None:
        group = split.group
        if product.can_split_inputs(split):
            self.columns = split.share()
            product.keep_inputs(self.columns, self.has_bias and not group.rank)
            for source in sources if self.has_bias else ():
                context.slots.ignore(f"{source}.bias")
            if self._reduce:
                self.register_forward_hook(lambda _, inputs, out: group.all_reduce(out))
            return
        # The cuts would go through groups of inputs that share a scale, so the outputs are cut.
        widths = split.widths()
        self.register_forward_pre_hook(lambda _, inputs: group.all_gather(inputs[0], widths))
        if part := Part.aligned(self.outputs, group.size):
            self.split_outputs(Split((part,), group), gather=True)
        if group.rank and not self._reduce:
            self.register_forward_hook(lambda _, inputs, out: torch.zeros_like(out))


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
