"""Plugins that are asked for by name. A lookup imports only the entry it needs."""

import pkgutil
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from typing import Any, Generic, TypeVar

from vllm.exceptions import MissingPackageError, PluginError
from vllm.plugins.packages import provider

T = TypeVar("T")

GROUP_PREFIX = "vllm.plugins.v1"
_IN_CODE = "registered in code"


@dataclass(frozen=True)
class Claim:
    """One package's claim to a name."""

    target: Any  # The object, or "module:attribute".
    package: str
    overrides: bool = False
    extras: tuple[str, ...] = ()  # Of its package, from an entry point that ends in `[extra]`.

    def missing_extra(self) -> str | None:
        """Says which of its extras isn't installed, if one isn't."""
        for extra in self.extras:
            if not _is_installed(self.package, extra):
                return f"it needs the extra {extra!r} of {self.package}, which isn't installed"
        return None


class Registry(Generic[T]):
    """The entry points of `vllm.plugins.v1.KIND`.

    An entry in `vllm.plugins.v1.KIND.override` wins over another package's of the same name.
    """

    def __init__(self, kind: str, noun: str) -> None:
        self.kind = kind
        self.noun = noun
        self.group = f"{GROUP_PREFIX}.{kind}"

    @cached_property
    def _claims(self) -> dict[str, list[Claim]]:
        claims: dict[str, list[Claim]] = {}
        for group, overrides in (self.group, False), (f"{self.group}.override", True):
            for entry in entry_points().select(group=group):
                package = entry.dist.name if entry.dist else entry.module
                target, *extras = re.findall(r"[\w.:-]+", entry.value)  # "module:name [extra]"
                claim = Claim(target, package, overrides, tuple(extras))
                claims.setdefault(entry.name, []).append(claim)
        return claims

    def __contains__(self, name: str) -> bool:
        return name in self._claims

    def names(self) -> list[str]:
        return sorted(self._claims)

    def register(self, name: str, target: T | str) -> None:
        """Claim `name` from code, in place of any earlier claim."""
        self._claims[name] = [Claim(target, _IN_CODE)]

    def from_code(self) -> dict[str, T | str]:
        """What `register` was given. Another process has to be told of these."""
        claims = self._claims.items()
        return {name: claim.target for name, [claim, *_] in claims if claim.package == _IN_CODE}

    def claim(self, name: str) -> Claim:
        """The claim to `name` that holds."""
        if name not in self:
            if package := provider(self.kind, name):
                message = f"The {self.noun} {name!r} needs the package {package}. Install it."
                raise MissingPackageError(message)
            raise PluginError(
                f"No installed plugin provides the {self.noun} {name!r}. Installed: "
                f"{', '.join(self.names()) or 'none'}. Use one of those, or install a package "
                f"that has it in the entry-point group {self.group!r}."
            )
        claims = self._claims[name]
        claims = [claim for claim in claims if claim.overrides] or claims
        if len(claims) > 1:
            raise PluginError(
                f"The {self.noun} {name!r} is claimed by "
                f"{' and '.join(sorted(claim.package for claim in claims))}. Uninstall one, or "
                f"have exactly one declare it in the entry-point group '{self.group}.override'."
            )
        return claims[0]

    def load(self, name: str) -> T:
        claim = self.claim(name)
        if not isinstance(claim.target, str):
            return claim.target
        try:
            return pkgutil.resolve_name(claim.target)
        except Exception as error:
            if reason := claim.missing_extra():
                raise PluginError(f"The {self.noun} {name!r} can't be used: {reason}.") from error
            raise PluginError(
                f"The {self.noun} {name!r} ({claim.package}) failed to load: "
                f"{type(error).__name__}: {error}"
            ) from error


def registries() -> list[str]:
    """Every kind of plugin that something installed provides."""
    groups = (group for group in entry_points().groups if group.startswith(f"{GROUP_PREFIX}."))
    return sorted({group.removeprefix(f"{GROUP_PREFIX}.").split(".")[0] for group in groups})


def _is_installed(package: str, extra: str) -> bool:
    from packaging.requirements import Requirement

    for requirement in map(Requirement, metadata.requires(package) or ()):
        needed = requirement.marker and requirement.marker.evaluate({"extra": extra})
        if needed and not any(metadata.distributions(name=requirement.name)):
            return False
    return True


@cache
def entry_points() -> metadata.EntryPoints:
    found: Any = metadata.entry_points()  # Python 3.11 gives a look-alike.
    return found
