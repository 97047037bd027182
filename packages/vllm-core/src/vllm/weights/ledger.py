"""Which of a running model's tensors can be trusted."""

from collections.abc import Iterable
from typing import NamedTuple

from vllm.weights.slots import some_names


class Refusal(NamedTuple):
    """Why the model can't run as it is."""

    reason: str
    temporary: bool  # An update that is under way will end it.


class Ledger:
    """A tensor that was dropped, or was part of an update that broke off, must be written again."""

    def __init__(self) -> None:
        self.changed = False  # Since the engine last dropped what it had computed.
        self.from_files = True  # Whether reading the checkpoint again would give these weights.
        self.invalid: set[str] = set()
        self._cause = ""
        self._update: set[str] | None = None  # The names that an open one has touched.

    @property
    def updating(self) -> bool:
        return self._update is not None

    @property
    def has_touched(self) -> bool:
        return bool(self._update)

    def begin(self) -> None:
        self._update = set()

    def end(self) -> None:
        self._update = None

    def touch(self, names: Iterable[str] = ()) -> None:
        """Before writing."""
        self.changed, self.from_files = True, False
        if self._update is not None:
            self._update.update(names)

    def invalidate(self, names: Iterable[str], cause: str) -> None:
        """Also ends an open update, and invalidates what that has touched."""
        if lost := (self._update or set()).union(names):
            self.invalid |= lost
            self._cause = cause
        self._update = None

    def refusal(self) -> Refusal | None:
        if self.updating:
            return Refusal("A weight update has started, and has not been finished.", True)
        if self.invalid:
            return Refusal(
                f"{self._cause} The engine can't generate until it is given "
                f"{some_names(self.invalid)}. Load those, or go back to the model's files with "
                'collective_rpc("reload_weights").',
                False,
            )
        return None
