"""How ranks exchange tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class Group:
    """The ranks that share each layer. All of them must make the same calls in the same order.

    `handle` is a process group of torch.distributed. A platform may subclass this.
    """

    def __init__(self, handle: Any, capturable: bool = False) -> None:
        self.handle = handle
        self.capturable = capturable  # Whether a graph may hold these calls.
        self.rank: int = handle.rank()
        self.size: int = handle.size()
        self.description: str = handle.name()  # For `vllm plugins`, as is the next.
        self.refusals: dict[str, str] = {}  # Why each faster way isn't used.

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with the first rank's."""
        dist.broadcast(x, group=self.handle, group_src=0)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of each rank's `x`, the same to the bit on all. `x` may be overwritten."""
        dist.all_reduce(x := x.contiguous(), group=self.handle)
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Each rank's `x` side by side. `widths` has the size of their last axes."""
        if lacking := max(widths) - widths[self.rank]:
            x = F.pad(x, (0, lacking))
        every = x.new_empty(self.size * len(x), *x.shape[1:])
        dist.all_gather_into_tensor(every, x.contiguous(), group=self.handle)
        parts = zip(every.unflatten(0, (self.size, len(x))), widths, strict=True)
        return torch.cat([part[..., :width] for part, width in parts], dim=-1)
