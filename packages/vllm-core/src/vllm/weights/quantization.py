"""How a quantized checkpoint changes a model's layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from vllm.config import ModelConfig
from vllm.ops.scheme import QuantScheme, Tensors

Role = Literal["linear", "embedding", "head"]


@dataclass(frozen=True)
class StoredModule:
    """One of a checkpoint's matrices. A tied head is served by its embedding's."""

    name: str  # As the checkpoint spells it.
    role: Role
    inputs: int
    outputs: int
    bias: bool  # Whether the layer reads one.
    # What the files hold for it, by the names' last part and with no contents. None if the weights
    # are dummy ones, in which case only the scheme counts.
    tensors: Mapping[str, Tensor] | None


@dataclass(frozen=True)
class StoredWeight:
    """How a module becomes `scheme`'s tensors. With no `convert`, a plain weight is rounded."""

    scheme: QuantScheme
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # What `convert` takes.
    convert: Callable[[Tensors], Tensors] | None = None  # Runs on the model's device.
    # For large tensors: the axes along which the outputs and the inputs lie, in order and evenly
    # packed. A rank then reads only its own part of them, and `convert` finds zeros elsewhere.
    axes: Mapping[str, tuple[int, int]] = field(default_factory=dict)


class QuantizationMethod(ABC):
    """A value of `quantization`, or of `quant_method` in a checkpoint's config."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @abstractmethod
    def weight(self, module: StoredModule) -> StoredWeight | None:
        """None leaves the module in the model's own type."""
