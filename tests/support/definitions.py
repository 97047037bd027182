"""Finds where our names are defined by reading the source, which every Python reads alike."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


class Definition(NamedTuple):
    module: str
    node: ast.stmt


def is_ours(module):
    return module.startswith("vllm")


def path_of(module):
    package, *parts = module.split(".")
    path = Path(find_spec(package).origin).parent.joinpath(*parts)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def name_of(node):
    """The name that a statement defines, if it defines one."""
    match node:
        case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            return name
        case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
            return name
    return None


@cache
def scope(module):
    """Each top-level name's statement, or for one that is imported, its module and name there."""
    names = {}
    for outer in ast.parse(path_of(module).read_text()).body:
        for node in outer.body if isinstance(outer, ast.If) else [outer]:
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if alias.name == "*":
                        names |= scope(node.module)
                    else:
                        names[alias.asname or alias.name] = node.module, alias.name
            elif name := name_of(node):
                names[name] = node
    return names


def find(module, name):
    """What `name` means in `module`. None if it is a module, a built-in or another project's."""
    found = scope(module).get(name)
    if isinstance(found, tuple):
        return find(*found) if is_ours(found[0]) else None
    return found and Definition(module, found)
