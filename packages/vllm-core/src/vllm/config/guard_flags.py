"""The flags that decide who gets in. An empty one is a mistake, which must not pass for unset."""

import re
from typing import Any

_NAMES = re.compile(r"--(api-key|host|uds|middleware|ssl-[\w-]+|allowed-[\w-]+)")


def is_guard(flag: str) -> bool:
    return _NAMES.fullmatch(flag) is not None


def is_blank(value: Any) -> bool:
    """Whether it is text of only spaces, an empty list, or a list with such an item."""
    if isinstance(value, list | tuple):
        return not value or any(isinstance(item, str) and is_blank(item) for item in value)
    return isinstance(value, str) and not value.strip()
