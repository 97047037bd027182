"""A checkpoint's `quantization_config`, and which of its modules it applies to."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import combinations
from typing import Any, ClassVar, NoReturn

from vllm.api import CheckpointError, ModelConfig, QuantizationMethod, StoredModule

_LEAST_OUTPUTS = 32  # Narrower layers, such as gates, are sensitive and take no room.
_EXCLUSIONS = (
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "modules_to_not_convert",
    "linear_weights_not_to_quantize",
)


class Settings(dict[str, Any]):
    """A value of None counts as unset."""

    def __init__(self, values: Any, where: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise CheckpointError(f"{where} must be an object, got {values!r:.100}. Repair it.")
        super().__init__({key: value for key, value in values.items() if value is not None})
        self.where = where

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(value == each and type(value) is type(each) for each in allowed):
            self.refuse(key, " or ".join(repr(each) for each in allowed if each is not None))
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, (True, False), default)

    def group(self, key: str = "group_size") -> int:
        """Inputs that share a scale, or 0 for all."""
        value = self.get(key)
        if type(value) is not int or not (value == -1 or (value > 0 and value % 8 == 0)):
            self.refuse(key, "-1 or a multiple of 8")
        return max(self[key], 0)

    def block(self, key: str) -> tuple[int, int]:
        """The outputs and inputs that share a scale."""
        match self.get(key):
            case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % 8 == 0:
                return rows, columns
        self.refuse(key, "a pair such as [128, 128]")

    def refuse(self, key: str, supported: str) -> NoReturn:
        found = f"sets {key} to {self[key]!r:.100}" if key in self else f"lacks {key}"
        raise CheckpointError(
            f"The checkpoint's {self.where} {found}. Supported: {supported or 'leaving it unset'}."
        )


class SavedMethod(QuantizationMethod):
    """For checkpoints that a quantizer wrote."""

    settings_file: ClassVar[str | None] = None  # Where the tool's early releases kept them.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        values = getattr(config.hf_config, "quantization_config", None)
        if not values and self.settings_file:
            values = config.files.read_json(self.settings_file)
        if not values:
            raise CheckpointError(
                f"quantization={config.quantization!r} is for checkpoints saved that way, and "
                f"{config.model!r} has no quantization_config. To quantize a model as it loads, "
                "use 'fp8', 'int8' or 'int4'."
            )
        self.settings = Settings(values)

    @cached_property
    def _excluded(self) -> "NameList":
        return NameList(name for key in _EXCLUSIONS for name in self.settings.get(key, ()))

    def is_quantized(self, module: StoredModule, *marks: str) -> bool:
        """The files decide, by holding one of the tensors `marks`. Dummy weights have none."""
        if module.tensors is None:
            wanted = module.role == "linear" and is_quantizable(module)
            return wanted and self._excluded.first(module.name) is None
        # Bytes mean nothing without their scales, whose absence is then reported.
        narrow = "weight" in module.tensors and module.tensors["weight"].itemsize == 1
        if not (narrow or any(mark in module.tensors for mark in marks)):
            return False
        if module.inputs % 8:
            raise CheckpointError(
                f"{module.name} has {module.inputs} inputs, and quantized layers need a multiple "
                "of 8. Leave it out when quantizing."
            )
        return True


def is_quantizable(module: StoredModule) -> bool:
    return module.inputs % 8 == 0 and module.outputs >= _LEAST_OUTPUTS


class NameList:
    """Entries that each mean modules: by a dotted part of a name, with wildcards, or "re:PATTERN".

    A list may name each of a model's thousands of experts, so plain entries are looked up.
    """

    def __init__(self, entries: Iterable[object]) -> None:
        self._entries = list(map(str, entries))
        self._plain: dict[str, int] = {}
        self._patterns: list[tuple[int, str]] = []
        for index, entry in enumerate(self._entries):
            part = entry.removesuffix(".weight").strip(".")
            if entry.startswith("re:"):
                self._patterns.append((index, entry))
            elif "*" in part:
                self._patterns.append((index, f"*.{part}.*"))
            else:
                self._plain.setdefault(part, index)

    def first(self, name: str) -> str | None:
        """The first entry that means `name`."""
        words = name.split(".")
        parts = (".".join(words[i:j]) for i, j in combinations(range(len(words) + 1), 2))
        found = [self._plain[part] for part in parts if part in self._plain]
        found += [
            index
            for index, each in self._patterns
            if (matches(each[3:], name) if each[:3] == "re:" else fnmatchcase(f".{name}.", each))
        ]
        return self._entries[min(found)] if found else None


def matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.match(pattern, name))
    except re.error as error:
        raise CheckpointError(
            f"The checkpoint's quantization_config has the bad pattern {pattern!r:.100}: {error}."
        ) from None
