"""How an op gets its implementation."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, ClassVar, TypeVar

if TYPE_CHECKING:
    from vllm.platform import Platform


@dataclass(eq=False)
class Op:
    """An op's fields are its spec, and its `__call__` is the reference.

    A kernel is a subclass, offered through the `vllm_kernels` hook.
    """

    priority: ClassVar[int] = 0
    capturable: ClassVar[bool] = True  # It never waits for the device.

    def refusal(self) -> str | None:
        """Why this kernel can't serve its spec, if it can't."""
        return None

    def setup(self, platform: "Platform") -> None:
        """Called once, on the kernel that was chosen."""


OpT = TypeVar("OpT", bound=Op)


class OpBinder:
    """Picks the best kernel on offer for each op of one engine, and remembers why."""

    def __init__(self, platform: "Platform", offers: Iterable[type[Op]]) -> None:
        self._platform = platform
        self._offers = sorted(offers, key=lambda offer: -offer.priority)
        names = os.environ.get("VLLM_DISABLED_KERNELS", "").split(",")
        self._disabled = {name.strip(): "VLLM_DISABLED_KERNELS lists it" for name in names}
        self.choices: dict[str, None] = {}  # An ordered set of lines.
        self.capturable = True

    def fork(self) -> "OpBinder":
        """One that reports its choices here, but whose kernels don't count in `capturable`."""
        other = OpBinder(self._platform, self._offers)
        other.choices = self.choices
        return other

    def bind(self, op: OpT, reference: str = "reference") -> OpT:
        """With no kernel, it returns `op` itself. `reference` is what the log then calls that."""
        spec = {field.name: getattr(op, field.name) for field in fields(op)}
        chosen, refusals = op, {}
        for offer in self._offers:
            # An op that extends another has more fields, and its kernels don't serve its base.
            if not issubclass(offer, type(op)) or len(fields(offer)) != len(spec):
                continue
            kernel = offer(**spec)
            if reason := self._disabled.get(offer.__name__) or kernel.refusal():
                refusals[offer.__name__] = reason
            else:
                chosen = kernel
                break
        chosen.setup(self._platform)
        self.capturable &= chosen.capturable
        name = reference if chosen is op else type(chosen).__name__
        self.record(type(op).__name__, name, refusals)
        return chosen

    def record(self, op: str, chosen: str, refusals: dict[str, str]) -> None:
        reasons = "".join(f" (not {name}: {reason})" for name, reason in refusals.items())
        self.choices[f"{op}: {chosen}{reasons}"] = None
