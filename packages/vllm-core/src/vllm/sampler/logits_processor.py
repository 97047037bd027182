"""The interface of a batched logits processor."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm.scheduler.plan import Admission


class Targets(NamedTuple):
    """Some of a step's sampled requests, as int32 arrays."""

    indices: np.ndarray  # In the logits.
    rows: np.ndarray
    lengths: np.ndarray  # Tokens so far, the prompt's too.


class LogitsProcessor(ABC):
    """Costs nothing in a step where no request uses it."""

    @abstractmethod
    def admit(self, admission: Admission) -> bool:
        """Forget the row's last request, and return whether the new one uses this feature."""

    @abstractmethod
    def apply(self, logits: Tensor, targets: Targets) -> dict[int, Exception] | None:
        """Change float32 logits in place. Returns the failures, by index in the logits."""

    def observe(self, tokens: Tensor, targets: Targets) -> None:  # noqa: B027
        """See the tokens that were sampled from the logits just processed."""
