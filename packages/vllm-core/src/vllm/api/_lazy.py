"""Turns the imports that a module shows to type checkers into imports on first use."""

import ast
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from vllm.plugins.packages import import_home


def export(module_name: str) -> tuple[list[str], Callable[[str], Any]]:
    """The `__all__` and `__getattr__` of a module, from its `if TYPE_CHECKING:` block."""
    module = sys.modules[module_name]
    block = next(x for x in ast.parse(inspect.getsource(module)).body if isinstance(x, ast.If))
    homes: dict[str, str] = {}
    for statement in block.body:
        assert isinstance(statement, ast.ImportFrom) and statement.module
        names = [alias.name for alias in statement.names]
        if names == ["*"]:
            names = import_module(statement.module).__all__
        homes |= dict.fromkeys(names, statement.module)

    def getattr_(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        import_home(homes[name], name)
        value = getattr(__import__(homes[name], fromlist=[name]), name)
        setattr(module, name, value)
        return value

    return sorted(homes), getattr_
