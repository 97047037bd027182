"""Converting each module as its tensors arrive, so that no model is held in two forms."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm.exceptions import CheckpointError
from vllm.ops.scheme import VECTOR, QuantScheme, Tensors
from vllm.sharding.split import Shard
from vllm.weights.quantization import StoredModule, StoredWeight
from vllm.weights.sliced import pieces

_CHUNK = 2**22  # Weights that are rounded at a time.


class Destination:
    """One layer's tensors, which its modules fill side by side. With no scheme, a plain weight."""

    def __init__(
        self, scheme: QuantScheme | None, tensors: Tensors, twin: Tensors | None = None
    ) -> None:
        """Dummy weights may be copies of `twin`, which is filled earlier."""
        self.scheme, self.tensors, self.twin = scheme, tensors, twin
        self.device = tensors["weight"].device
        self.lock = threading.Lock()
        self._modules: list[str] = []  # That have written the shared tensors, in this load.

    def write_rows(self, start: int, tensors: Tensors) -> None:
        for kind in tensors.keys() - QuantScheme.SHARED:
            self.tensors[kind][start : start + len(tensors[kind])] = tensors[kind]

    def write_shared(self, module: str, part: int, tensors: Tensors) -> None:
        with self.lock:
            if module in self._modules:
                self._modules.clear()
            first = self._modules[0] if self._modules else None
            self._modules.append(module)
            if "codebooks" in tensors:
                self.tensors["codebooks"][part] = tensors["codebooks"][0]
            if "input_scale" in tensors:
                scale, own = self.tensors["input_scale"], tensors["input_scale"]
                scale.copy_(scale.maximum(own) if first else own)
            if "order" in tensors:
                if first and not self.tensors["order"].equal(tensors["order"].int()):
                    raise CheckpointError(
                        f"{first} and {module} read one input, but group it in different orders. "
                        "Quantize the model again with no activation order, or with static groups."
                    )
                self.tensors["order"].copy_(tensors["order"])


@dataclass
class Conversion:
    """One module's way into the rows of `destination` from `start` on.

    A rank keeps only `rows` and `columns` of what `stored.convert` gives.
    """

    module: StoredModule
    stored: StoredWeight
    destination: Destination
    start: int
    part: int
    transposed: bool
    rows: Shard | None = None
    columns: Shard | None = None

    def inlets(self) -> dict[str, "Inlet"]:
        plain = self.module.outputs, self.module.inputs
        shapes = self.stored.shapes or {"weight": plain[::-1] if self.transposed else plain}
        self._arrived: Tensors = {}
        self._expected = len(shapes)
        return {kind: Inlet(self, kind, shape) for kind, shape in shapes.items()}

    def receive(self, kind: str, tensor: Tensor) -> None:
        with self.destination.lock:
            self._arrived[kind] = tensor
            if len(self._arrived) < self._expected:
                return
            arrived, self._arrived = self._arrived, {}
        device = self.destination.device
        if self.stored.convert:
            tensors = self.stored.convert(
                {kind: self._read(kind, arrived[kind]) for kind in arrived}
            )
            self._write(0, tensors)
            if self.destination.scheme:
                self.destination.write_shared(self.module.name, self.part, tensors)
            return
        weight, block = tensor.t() if self.transposed else tensor, self.stored.scheme.group or 1
        step = (_CHUNK // self.module.inputs // block + 1) * block  # Rows may share scales.
        for row in range(0, len(weight), step):
            self._write(row, self.stored.scheme.quantize(weight[row : row + step].to(device)))

    def _read(self, kind: str, stored: Tensor) -> Tensor:
        device = self.destination.device
        if kind not in self.stored.axes or not (self.rows or self.columns):
            return stored.to(device)
        shards: list[Shard | None] = [None] * stored.ndim
        even = self.module.inputs % 32 == 0  # Or else a row may end in part of a packed word.
        columns = self.columns if even and not self.stored.scheme.reordered else None
        for axis, shard in zip(self.stored.axes[kind], (self.rows, columns), strict=True):
            shards[axis] = shard and shard.scaled(stored.shape[axis])
        tensor = torch.zeros_like(stored, device=device)
        for index, _ in pieces(shards):
            tensor[index] = stored[index]
        return tensor

    def _write(self, row: int, tensors: Tensors) -> None:
        own, wanted = self.stored.scheme, self.destination.scheme
        if rows := self.rows:
            tensors = tensors | {x: rows.take(tensors[x]) for x in tensors.keys() - own.SHARED}
        for kind in {"scales", "global_scales", "offsets", "input_scale"} & tensors.keys():
            held = self.destination.tensors.get(kind, tensors[kind])
            if not tensors[kind].to(held.dtype).isfinite().all():
                raise CheckpointError(
                    f"The {kind} of {self.module.name} are not all finite. The checkpoint may be "
                    "damaged: download or quantize it again."
                )
        if "tables" in tensors and wanted:
            tensors["tables"] = tensors["tables"] + self.part
        if wanted:
            tensors = own.widen(tensors, wanted, self.module.inputs)
        else:
            tensors = {"weight": own.dequantize(tensors)}
        if columns := self.columns:
            along = {"weight", "scales", "offsets"} & tensors.keys()
            tensors = tensors | {kind: columns.take(tensors[kind], 1) for kind in along}
        self.destination.write_rows(self.start + row, tensors)


class Inlet:
    """Stands where a loader expects a tensor to copy into."""

    def __init__(self, conversion: Conversion, kind: str, shape: tuple[int, ...]) -> None:
        self._conversion, self._kind = conversion, kind
        self.shape, self.device = shape, conversion.destination.device

    def copy_(self, tensor: Tensor) -> None:
        self._conversion.receive(self._kind, tensor)

    def normal_(self, *, std: float, generator: torch.Generator) -> None:
        destination = self._conversion.destination
        if destination.twin is None:
            values = torch.empty(self.shape, device=self.device)
            self.copy_(values.normal_(0, std, generator=generator))
        elif not self._conversion.start:
            for kind, tensor in destination.twin.items():
                destination.tensors[kind].copy_(tensor)


def dummy_weight(scheme: QuantScheme, module: StoredModule) -> StoredWeight:
    """From a random plain weight to tensors that cost as much to multiply as a real module's."""

    def convert(stored: Tensors) -> Tensors:
        weight = stored["weight"]
        seeded = torch.Generator(weight.device).manual_seed(0)
        random: dict[str, Any] = {"generator": seeded, "device": weight.device}
        if scheme.element == "codes":
            kinds = scheme.tensors(module.inputs, module.outputs, weight.dtype)
            books = torch.randn(1, scheme.books, 2**scheme.bits, VECTOR, **random)
            codes = torch.randint(2**scheme.bits, kinds["weight"][0], **random)
            tensors = {"weight": codes.to(kinds["weight"][1]), "codebooks": books}
            tensors["scales"] = weight.std(1, keepdim=True) / scheme.books**0.5
            tensors["tables"] = weight.new_zeros(module.outputs, dtype=torch.int32)
        else:
            tensors = scheme.quantize(weight)
        if scheme.reordered:
            tensors["order"] = torch.randperm(module.inputs, **random)
        if scheme.static:
            tensors["input_scale"] = weight.new_full((1,), 1 / 32)
        return tensors

    if not (scheme.element == "codes" or scheme.reordered or scheme.static):
        return StoredWeight(scheme)
    return StoredWeight(scheme, {"weight": (module.outputs, module.inputs)}, convert)
