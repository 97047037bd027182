"""Run as a program: rewrites the list of all that `vllm.api` promises.

It refuses a change that could break a plugin, unless it is given `--breaking`.
"""

import ast
import sys
from copy import deepcopy
from importlib import import_module
from pathlib import Path

from support.definitions import find, name_of

SNAPSHOT = Path(__file__).parents[1] / "kit/api.txt"
COMMAND = "PYTHONPATH=tests python -m support.api_snapshot"
_MARKS = ("abstractmethod", "classmethod", "staticmethod", "property", "cached_property")


class Description:
    """A line for each name and each public member, with its type or signature."""

    def __init__(self, module="vllm.api"):
        self.unexported = {}  # Our classes that a signature uses, and one such signature's path.
        self._lines = {}
        definitions = {name: find(module, name) for name in import_module(module).__all__}
        self._exported = {found: name for name, found in definitions.items() if found}
        for name, found in definitions.items():
            self._path = name
            if found is None:
                self._lines[name] = "module"
            elif isinstance(found.node, ast.ClassDef):
                self._add_class(name, found)
            elif isinstance(found.node, ast.Assign) and not name.isupper():
                self._lines[name] = f"alias {self._type(found.module, found.node.value)}"
            else:
                self._lines[name] = self._member(found.module, found.node)

    def __str__(self):
        lines = (f"{path}: {text}".removesuffix(": ") for path, text in sorted(self._lines.items()))
        return "".join(f"{line}\n" for line in lines)

    def _add_class(self, name, definition):
        ancestors = list(_ancestors(definition))
        bases = [self._exported[each] for each in ancestors[1:] if each in self._exported]
        self._lines[name] = " ".join(["class", *bases])
        inherited = {
            x for each in ancestors[1:] if each in self._exported for x in _ancestors(each)
        }
        for owner in (each for each in ancestors if each not in inherited):
            for node in owner.node.body:
                member = name_of(node) or "_"
                hidden = member.startswith(("_", "model_config", "model_post_init"))
                self._path = f"{name}.{member}"
                if self._path not in self._lines and (
                    member in ("__init__", "__call__") or not hidden
                ):
                    self._lines[self._path] = self._member(owner.module, node)
        if _is_record(definition):
            self._lines.setdefault(f"{name}.__init__", _constructor(ancestors))

    def _member(self, module, node):
        if isinstance(node, ast.AnnAssign):
            return self._type(module, node.annotation)
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return ""
        arguments = deepcopy(node.args)
        arguments.defaults = [ast.Constant(...) for _ in arguments.defaults]
        arguments.kw_defaults = [default and ast.Constant(...) for default in arguments.kw_defaults]
        for each in ast.walk(arguments):
            if isinstance(each, ast.arg) and each.annotation:
                each.annotation = ast.Name(self._type(module, each.annotation))
        marks = [mark for mark in map(ast.unparse, node.decorator_list) if mark in _MARKS]
        marks += ["async"] if isinstance(node, ast.AsyncFunctionDef) else []
        result = f" -> {self._type(module, node.returns)}" if node.returns else ""
        return " ".join([*marks, f"def({ast.unparse(arguments)}){result}"])

    def _type(self, module, node):
        """An annotation's text, with the aliases that aren't exported written out."""
        match node:
            case ast.Constant(str(text)):
                return self._type(module, ast.parse(text, mode="eval").body)
            case ast.Subscript(ast.Name("Annotated"), ast.Tuple([inner, *_])):
                return self._type(module, inner)
            case ast.Subscript(outer, inner) if ast.unparse(outer) != "Literal":
                return f"{self._type(module, outer)}[{self._type(module, inner)}]"
            case ast.BinOp(left, _, right):
                return f"{self._type(module, left)} | {self._type(module, right)}"
            case ast.Tuple([_, *_] as items):
                return ", ".join(self._type(module, item) for item in items)
            case ast.List(items):
                return f"[{', '.join(self._type(module, item) for item in items)}]"
            case ast.Name(name) if found := find(module, name):
                if found in self._exported:
                    return self._exported[found]
                if isinstance(found.node, ast.ClassDef):
                    self.unexported.setdefault(f"{found.module}.{found.node.name}", self._path)
                elif not isinstance(found.node.value, ast.Call):  # As a `TypeVar` is.
                    return self._type(found.module, found.node.value)
        return ast.unparse(node)


def _ancestors(definition):
    """A class, and then those of ours that it inherits from."""
    yield definition
    for base in definition.node.bases:
        if found := find(definition.module, ast.unparse(base).partition("[")[0]):
            yield from _ancestors(found)


def _is_record(definition):
    marks = map(ast.unparse, [*definition.node.decorator_list, *definition.node.bases])
    return any(mark.startswith(("dataclass", "NamedTuple", "msgspec.Struct")) for mark in marks)


def _constructor(ancestors):
    """What a dataclass or a named tuple takes. Each field's type is on that field's line."""
    positional, named = {}, {}
    for owner in filter(_is_record, reversed(ancestors)):
        marks = " ".join(map(ast.unparse, [*owner.node.decorator_list, *owner.node.keywords]))
        for node in (each for each in owner.node.body if isinstance(each, ast.AnnAssign)):
            annotation, value = ast.unparse(node.annotation), ast.unparse(node.value or [])
            if annotation == "KW_ONLY":
                marks += "kw_only=True"
            elif "ClassVar" not in annotation and "init=False" not in value:
                optional = "default" in value if value.startswith("field(") else bool(value)
                fields = named if "kw_only=True" in marks + value else positional
                fields[name_of(node)] = name_of(node) + ("=..." if optional else "")
    parameters = ["self", *positional.values(), *(["*"] if named else []), *named.values()]
    return f"def({', '.join(parameters)})"


def breaks(old, new):
    """The paths at which a plugin that was written for the snapshot `old` could fail on `new`."""
    before, after = (dict(x.partition(": ")[::2] for x in text.splitlines()) for text in (old, new))
    broken = [path for path in before if path not in after or not _grew(before[path], after[path])]
    added = (path for path in after.keys() - before.keys() if path.partition(".")[0] in before)
    return sorted(broken + [path for path in added if "abstractmethod" in after[path]])


def _grew(before, after):
    """A class may gain bases. A function may gain optional parameters, and defaults."""
    if before.startswith("class") and "def(" not in before:
        return set(before.split()) <= set(after.split())
    if "def(" not in before or "def(" not in after:
        return before == after or (before == "" and "def(" not in after)
    old_marks, old_order, old_types, old_required = _signature(before)
    marks, order, types, required = _signature(after)
    return (
        marks in (old_marks, old_marks - {"abstractmethod"})
        and order[: len(old_order)] == old_order
        and types.items() >= old_types.items()
        and required <= old_required
    )


def _signature(text):
    """Its marks, its positional parameters, each parameter's type, and the required parameters."""
    marks, _, rest = text.partition("def(")
    function = ast.parse(f"def f({rest}: ...").body[0]
    arguments = function.args
    order = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    every = (each for each in ast.walk(arguments) if isinstance(each, ast.arg))
    types = {each.arg: ast.unparse(each.annotation or []) for each in every}
    types["return"] = ast.unparse(function.returns or [])
    required = set(order[: len(order) - len(arguments.defaults)])
    named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    required |= {each.arg for each, default in named if default is None}
    return set(marks.split()), order, types, required


if __name__ == "__main__":
    description = Description()
    if "--breaking" not in sys.argv and (paths := breaks(SNAPSHOT.read_text(), str(description))):
        sys.exit(f"These changes could break plugins: {', '.join(paths)}. See docs/plugins.md.")
    SNAPSHOT.write_text(str(description))
    for name, path in description.unexported.items():
        print(f"Add {name} to vllm.api, since {path} uses it.")
