"""Finds the PyTorch op in a step whose bits may depend on the batch, such as a matmul or a sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_MOVES = ("cat", "copy_", "_to_copy", "index", "index_select", "gather", "stack", "type_as")
_FILLS = ("empty", "zeros", "ones", "full", "arange")


class _Watcher(TorchDispatchMode):
    found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        copies = func.is_view or name in _MOVES or name.removeprefix("new_").startswith(_FILLS)
        if not (copies or self.found or _is_pointwise(name)):
            self.found = f"PyTorch's {name}"
        return func(*args, **kwargs or {})


def _is_pointwise(name: str) -> bool:
    """An in-place op may lack the tag that its plain form has."""
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return name not in ("max", "min") and any(torch.Tag.pointwise in op.tags for op in overloads)


def variant_op(step: Callable[[], Tensor]) -> str | None:
    with _Watcher() as watcher:
        step()
    return watcher.found
