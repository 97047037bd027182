"""One copy to the device for all of a step's small arrays."""

import numpy as np
import torch
from torch import Tensor

from vllm.platform import Platform

_ALIGNMENT = 16  # In words. Kernels are compiled for aligned pointers.
STAGING_SLACK = 1024  # Words to add to a step's arrays, for their alignment.


class Staging:
    """Packs arrays into one buffer on the device.

    The same sizes in the same order land at the same addresses, which lets a recorded step read
    new inputs.
    """

    def __init__(self, platform: Platform, words: int) -> None:
        self._platform = platform
        self._host = np.zeros(words, np.int32)
        self._device = torch.zeros(words, dtype=torch.int32, device=platform.device)
        self._used = 0

    def ints(self, values: np.ndarray, size: int | None = None, fill: int = 0) -> Tensor:
        """A flat int32 tensor that after `flush` holds `values`, padded with `fill` to `size`."""
        start, filled = self._used, self._used + values.size
        end = filled if size is None else start + size
        if not filled <= end <= len(self._host):
            raise RuntimeError(f"{values.size} values, padded to {size}, don't fit in staging.")
        self._host[start:filled] = values.ravel()
        self._host[filled:end] = fill
        self._used = min(end + -end % _ALIGNMENT, len(self._host))
        return self._device[start:end]

    def floats(self, values: np.ndarray) -> Tensor:
        """Likewise in float32."""
        return self.ints(values.astype(np.float32, copy=False).view(np.int32)).view(torch.float32)

    def flush(self, more: bool = False) -> None:
        """Send what was added. It stays valid until the next flush, or with `more` through it."""
        self._platform.upload(self._host[: self._used], out=self._device[: self._used])
        self._used *= more
