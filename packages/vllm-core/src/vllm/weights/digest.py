"""A hash of a checkpoint's contents, whatever its format, place and name."""

from collections.abc import Iterable, Sequence
from functools import partial
from hashlib import sha256
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm.config import ModelConfig
from vllm.plugins.kinds import WEIGHT_LOADERS
from vllm.weights.slots import Slots


def weights_digest(config: ModelConfig) -> bytes:
    """Reads every tensor, in the loader's own threads."""
    hasher = _Hasher()
    WEIGHT_LOADERS.load(config.load_format)(config).fill(hasher)
    # A loader that stores nothing draws its weights from the seed.
    contents = sorted(hasher.digests.items()) or (config.load_format, config.seed)
    return sha256(repr(contents).encode()).digest()


class _Hasher(Slots):
    def __init__(self) -> None:
        super().__init__({}, ())
        self.digests: dict[str, str] = {}

    def match(self, stored: Iterable[tuple[str, Sequence[int]]]) -> dict[str, Any]:
        host = torch.device("cpu")
        return {
            name: SimpleNamespace(shape=shape, device=host, copy_=partial(self._hash, name))
            for name, shape in stored
        }

    def _hash(self, name: str, tensor: Tensor) -> None:
        raw = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
        self.digests[name] = f"{tensor.dtype} {list(tensor.shape)} {sha256(raw.data).hexdigest()}"
