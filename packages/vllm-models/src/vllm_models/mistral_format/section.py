"""Reading one object of params.json, so that no key of it is passed over unnoticed."""

from typing import Any, NoReturn

from vllm.api import CheckpointError

_REQUIRED: Any = object()
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a string",
    dict: "an object",
}


class Section:
    """A key is taken out as it is read, and `finish` refuses those left. A null counts as unset."""

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def take(self, key: str, kind: type | None = None, default: Any = _REQUIRED) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise CheckpointError(f"params.json lacks {self._prefix}{key}. Repair it.")
            return default
        value = self._values.pop(key)
        if kind is float and type(value) is int:
            return float(value)
        if kind and type(value) is not kind:
            self.refuse(key, value, _KINDS[kind])
        return value

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.take(key, int, default)) is not None and value < 1:
            self.refuse(key, value, "at least 1")
        return value

    def section(self, key: str) -> "Section":
        return Section(self.take(key, dict), f"{self._prefix}{key}.")

    def require(self, **built: Any) -> None:
        """Keys that may be unset, each with the one value that is implemented."""
        for key, only in built.items():
            if (value := self.take(key, default=only)) != only:
                self.refuse(key, value, f"{only!r}, as no other value is implemented")

    def drop(self, *keys: str) -> None:
        """Keys that don't change results."""
        for key in keys:
            self._values.pop(key, None)

    def finish(self) -> None:
        if left := [self._prefix + key for key in self._values]:
            raise CheckpointError(
                f"params.json sets {', '.join(left):.300}, which may change results and isn't "
                "implemented for this model. Use its files in Transformers' format, if it has them."
            )

    def refuse(self, key: str, value: Any, expected: str) -> NoReturn:
        raise CheckpointError(
            f"params.json sets {self._prefix}{key} to {value!r:.100}. It must be {expected}."
        )
