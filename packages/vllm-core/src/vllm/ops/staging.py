"""One copy to the device for all of a step's small arrays."""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from vllm.platform import Platform

_ALIGNMENT = 16  # In words. Kernels are compiled for aligned pointers.
_VIEWS_KEPT = 256
STAGING_SLACK = 1024  # Words to add to a step's arrays, for their alignment.


class Staging:
    """Packs arrays into one buffer on the device.

    The same sizes in the same order land at the same addresses, which lets a captured graph read
    new inputs. They get the same tensors too, as making a view costs more than filling it.
    """

    def __init__(self, platform: Platform, words: int) -> None:
        self._platform = platform
        self._host = np.zeros(words, np.int32)
        device = torch.zeros(words, dtype=torch.int32, device=platform.device)
        self._view = lru_cache(_VIEWS_KEPT)(partial(_view, device))
        self._used = 0

    def ints(self, values: np.ndarray, size: int | None = None, fill: int = 0) -> Tensor:
        """A flat int32 tensor that after `flush` holds `values`, padded with `fill` to `size`."""
        return self._add(values.ravel(), torch.int32, size, fill)

    def floats(self, values: np.ndarray) -> Tensor:
        """Likewise in float32."""
        return self._add(values.astype(np.float32).ravel().view(np.int32), torch.float32)

    def longs(self, values: np.ndarray) -> Tensor:
        """Likewise in int64, which PyTorch indexes with."""
        return self._add(values.astype(np.int64).ravel().view(np.int32), torch.int64)

    def flush(self, more: bool = False) -> None:
        """Send what was added. It stays valid until the next flush, or with `more` through it."""
        out = self._view(0, self._used, torch.int32)
        self._platform.upload(self._host[: self._used], out=out)
        self._used *= more

    def _add(
        self, words: np.ndarray, dtype: torch.dtype, size: int | None = None, fill: int = 0
    ) -> Tensor:
        start, filled = self._used, self._used + words.size
        end, room = filled if size is None else start + size, self._host.size
        if not filled <= end <= room:
            raise RuntimeError(f"{words.size} values, padded to {size}, don't fit in staging.")
        self._host[start:filled] = words
        if filled < end:
            self._host[filled:end] = fill
        self._used = min(end + -end % _ALIGNMENT, room)
        return self._view(start, end, dtype)


def _view(words: Tensor, start: int, end: int, dtype: torch.dtype) -> Tensor:
    return words[start:end].view(dtype)
