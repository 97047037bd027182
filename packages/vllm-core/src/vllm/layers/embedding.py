"""From ids to vectors, and back to logits."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.exceptions import VLLMValidationError
from vllm.layers.base import BuildContext, Layer
from vllm.layers.linear import Linear
from vllm.layers.linear_weights import LinearWeights
from vllm.ops.dense import GatherOp, LinearOp, ScaleOp
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Shard, Sharding, Split


class Embedding(Layer):
    """Ranks shard the vocabulary, and each gets the whole result."""

    parallel = True
    packable: ClassVar[bool] = True
    rows: Shard | None = None  # What this rank keeps of the table, if not all.
    # If LoRA is on: from the ids and the base model's rows, to each token's own.
    adapter: Callable[[Tensor, Tensor], Tensor] | None = None

    def __init__(self, count: int, size: int, scale: float = 1) -> None:
        super().__init__()
        self.count, self.size, self.scale = count, size, scale

    def outline(self, x: Tensor, *others: object) -> Tensor:
        return torch.empty(*x.shape, self.size, device=x.device)

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        if part := Part.aligned(self.count, group.size):
            self.rows, self._group = Split((part,), group).shard(), group
        return Sharding()

    def bind(self, context: BuildContext, name: str) -> None:
        self._name = name
        table = LinearOp(self.size, self.count, False, context.dtype)
        matrix = LinearWeights(context, [{name: self.count}], table, "embedding", self.packable)
        if self.rows:
            matrix.keep_outputs(self.rows)
        find_targets = partial(matrix.targets, {name: self.count})
        self.stored = context.expect_packed(matrix.op.tensors(), find_targets)
        self.packed = context.ops.bind(matrix.op) if matrix.scheme else None
        self.weight = self.stored.tensors["weight"]
        if not self.packed:
            self.op = context.ops.bind(GatherOp(self.size, context.dtype))
        self._scale = None
        if self.scale != 1:  # Rounded to the type, as it is in training.
            factor = torch.tensor(self.scale, dtype=context.dtype).item()
            self._scale = context.ops.bind(ScaleOp(factor, context.dtype))
        self._read: Callable[[Tensor], Tensor] | None = None

    def prepare(self) -> None:
        if self.packed:
            self.weights = self.stored.pack(self.packed.prepare)
            read = self.packed.row_reader(self.weights)
            assert read
            self.read_through(read)

    refresh = Layer.refresh  # Packing is repeated without it.

    def read_through(self, read: Callable[[Tensor], Tensor]) -> None:
        """Take rows from another layer's copy of the weight."""
        self._read = read
        del self.weight

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.base_rows(ids)
        return self.adapter(ids, rows) if self.adapter else rows

    def base_rows(self, ids: Tensor) -> Tensor:
        """Without any adapter's changes."""
        if self.rows is None:
            return self._look_up(ids)
        indices = ids - self.rows.spans[0].start
        own = indices.clamp(0, self.rows.local_size - 1)
        rows = self._look_up(own).masked_fill_((own != indices)[..., None], 0)
        return self._group.all_reduce(rows)

    def _look_up(self, ids: Tensor) -> Tensor:
        rows = self._read(ids) if self._read else self.op(self.weight, ids)
        return self._scale(rows) if self._scale else rows


class PositionEmbedding(Embedding):
    """The checkpoint's table has `offset` unused rows before its `count` positions."""

    parallel = False
    packable = False

    def __init__(self, count: int, size: int, offset: int = 0) -> None:
        super().__init__(offset + count, size)
        self.positions = count

    def bind(self, context: BuildContext, name: str) -> None:
        if (length := context.config.model_config.max_model_len) > self.positions:
            raise VLLMValidationError(
                f"max_model_len is {length}, but the model has learned only {self.positions} "
                "positions. Lower it.",
                parameter="max_model_len",
            )
        super().bind(context, name)
        self.weight = self.weight[-self.positions :]


class LMHead(Linear):
    """Logits from hidden states. If `tied`, it shares the embedding's weight.

    As in Transformers, a different weight in the checkpoint overrules `tied`.
    """

    role = "head"
    parallel = True  # Ranks shard the vocabulary, and gather the logits.

    def __init__(self, embedding: Embedding, tied: bool) -> None:
        super().__init__(embedding.size, embedding.count)
        self._tied_to = [embedding] if tied else []  # In a list, so that it is no submodule.

    @property
    def tied_to(self) -> Embedding | None:
        return self._tied_to[0] if self._tied_to else None

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        if part := Part.aligned(self.outputs, group.size):
            split = Split((part,), group)
            self.split_outputs(split)
            self._group, self._widths = group, split.widths()
        return Sharding()

    def forward(self, x: Tensor) -> Tensor:
        return self._gathered(self.adapter(x)) if self.adapter else self.base_logits(x)

    def base_logits(self, x: Tensor) -> Tensor:
        """Without any adapter's changes."""
        return self._gathered(self.op(x, self.weights))

    def _gathered(self, logits: Tensor) -> Tensor:
        return self._group.all_gather(logits, self._widths) if self.rows else logits

    def bind(self, context: BuildContext, name: str) -> None:
        if self.tied_to and not context.slots.tie(f"{name}.weight", f"{self.tied_to._name}.weight"):
            self._tied_to = []
        if not self._tied_to:
            return super().bind(context, name)
        (embedding,) = self._tied_to
        count = self.rows.local_size if self.rows else embedding.count
        plain = LinearOp(embedding.size, count, False, context.dtype)
        self.op = embedding.packed or context.ops.bind(plain)

    def prepare(self) -> None:
        if not (embedding := self.tied_to):
            return super().prepare()
        if embedding.packed:
            self.weights = embedding.weights
            return
        self.weights, _ = embedding.stored.pack(lambda table: (self._pack(table), table))
        assert isinstance(self.op, LinearOp)
        if read := self.op.row_reader(self.weights):
            embedding.read_through(read)
            embedding.stored.pack(lambda both: both[0])  # Drops the table.

    refresh = Layer.refresh
