"""Taking the memory from under tensors, and giving it back. Their views stay valid."""

from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage


class Released:
    """If `keep`, the values wait in host memory, which PyTorch then holds for the next time."""

    def __init__(self, tensors: Sequence[Tensor], keep: bool) -> None:
        by_address = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}
        self._sizes = [(storage, storage.nbytes()) for storage in by_address.values()]
        self._copies: list[Tensor] = []
        self.bytes = sum(size for _, size in self._sizes)
        for storage, size in self._sizes if keep else ():
            host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=storage.is_cuda)
            self._copies.append(host.copy_(_bytes(storage), non_blocking=True))
        self.free()  # The allocator reuses memory in the stream's order, and so after the copies.

    def free(self) -> None:
        for storage, _ in self._sizes:
            storage.resize_(0)

    def allocate(self) -> None:
        for storage, size in self._sizes:
            storage.resize_(size)

    def fill(self) -> None:
        """With zeros if nothing was kept, as a graph may be captured before they are written."""
        for index, (storage, _) in enumerate(self._sizes):
            if self._copies:
                _bytes(storage).copy_(self._copies[index], non_blocking=True)
            else:
                _bytes(storage).zero_()


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
