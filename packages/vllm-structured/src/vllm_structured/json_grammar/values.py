"""From a schema to the rule for its values.

A value must often satisfy several schemas at once. Those are its `parts`, and each choice of the
branches of their unions gives another list of them.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vllm.api import Schema
from vllm_structured.json_grammar import layout
from vllm_structured.json_grammar.layout import INDENTS, Marks, Member
from vllm_structured.json_grammar.objects import object_rule
from vllm_structured.json_grammar.scalars import Scalars, Unsatisfiable
from vllm_structured.lark import NOTHING, LarkWriter, either
from vllm_structured.validation import validator

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_OF_SCALARS = (
    "type",
    "enum",
    "const",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
)
_COMBINERS = ("$ref", "$defs", "allOf", "anyOf", "oneOf")
_LEFT_TO_VALIDATION = (
    "oneOf",
    "not",
    "if",
    "contains",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
)


def schema_to_lark(schema: Schema, whitespace: str | None) -> tuple[str, bool]:
    """The grammar for what `modernize` returned, and whether it is exact."""
    values = Values(LarkWriter(), schema, whitespace)
    try:
        return values.lark.text(values.rule([schema], depth=0)), values.exact
    except Unsatisfiable as error:
        raise ValueError(f"no value can satisfy it: {error}") from None


class Values(Scalars):
    def __init__(
        self, lark: LarkWriter, root: Schema, whitespace: str | None, any_order: bool = False
    ) -> None:
        """With `any_order`, an object's required keys need not come as the schema lists them."""
        super().__init__(lark)
        self.any_order = any_order
        self._definitions = root["$defs"]
        self._whitespace = whitespace
        self._rules: dict[tuple[int, ...], str | Unsatisfiable] = {}
        self._kept: list[Any] = []  # So that no other schema gets the identity of one of these.

    def rule(self, schemas: list[Any], depth: int) -> str:
        """The rule for a value that is inside `depth` brackets. Raises Unsatisfiable."""
        depth = min(depth, len(INDENTS) - 1)
        schemas = [self._target(each) for each in schemas if each not in (True, {})]
        key = (depth, *dict.fromkeys(map(id, schemas)))
        if key not in self._rules:
            self._kept.append(schemas)
            self._rules[key] = name = self.lark.reserve()
            body = NOTHING
            try:
                body = self._union(schemas, depth)
            except Unsatisfiable as error:
                self._rules[key] = error
            self.lark.define(name, body)
        if isinstance(found := self._rules[key], Unsatisfiable):
            raise found
        return found

    def marks(self, brackets: str, depth: int) -> Marks:
        return Marks.of(self.lark, brackets, depth, self._whitespace)

    def branches(
        self, schemas: list[Any], taken: dict[int, Schema] | None = None
    ) -> Iterator[list[Schema]]:
        """Each list of parts that satisfies all of `schemas`, and has those of `taken`."""
        pending, parts = list(schemas), dict(taken or {})
        while pending:
            schema = pending.pop(0)
            if schema is False:
                return
            if isinstance(schema, tuple):  # A union.
                for branch in schema:
                    yield from self.branches([branch, *pending], parts)
                return
            if schema is True or id(schema) in parts:
                continue
            if schema.get("not") in (True, {}):  # As zod writes "never".
                return
            parts[id(schema)] = schema
            self.exact &= schema.keys().isdisjoint(_LEFT_TO_VALIDATION)
            inner = [self._referred(schema)] if "$ref" in schema else []
            inner += schema.get("allOf", ())
            inner += [tuple(schema[key]) for key in ("anyOf", "oneOf") if key in schema]
            pending[:0] = inner
        yield _in_key_order(list(parts.values()))

    def constants(self, parts: list[Schema]) -> list[Any] | None:
        """The values that `parts` allow, if one of them lists its values."""
        lists = (p.get("enum", [p.get("const")]) for p in parts if "enum" in p or "const" in p)
        if (listed := next(lists, None)) is None:
            return None
        tests = [{key: part[key] for key in _OF_SCALARS if key in part} for part in parts]
        if any(isinstance(value, dict | list) for value in listed):
            self.exact &= all(part.keys() <= {*_OF_SCALARS, *_COMBINERS} for part in parts)
        return list(filter(validator({"allOf": tests}).is_valid, listed))

    def finite(self, schemas: list[Any]) -> list[Any] | None:
        """The values that `schemas` allow, if each of their branches lists them."""
        values = []
        for parts in self.branches(schemas):
            if (listed := self.constants(parts)) is None:
                return None
            values += listed
        return values

    def keys(self, parts: list[Schema], comparable: bool) -> list[str]:
        """Terminals for the strings that `parts` allow."""
        if (listed := self.constants(parts)) is not None:
            return list(map(self.constant, listed))
        return [self.string(parts, comparable)] if "string" in types_of(parts) else []

    def _referred(self, schema: Schema) -> Any:
        return self._definitions[schema["$ref"].rpartition("/")[2]]

    def _target(self, schema: Any) -> Any:
        """What a bare reference stands for, so that all references to it share one rule."""
        return self._referred(schema) if schema and schema.keys() == {"$ref"} else schema

    def _union(self, schemas: list[Any], depth: int) -> str:
        options, cause = [], Unsatisfiable("a schema in it is false")
        for parts in self.branches(schemas):
            if (listed := self.constants(parts)) is not None:
                options += self.listed(listed, depth)
                cause = Unsatisfiable("no value of its enum or const fits")
                continue
            cause = Unsatisfiable("its types rule each other out")
            for kind in types_of(parts):
                try:
                    options.append(self.typed(kind, parts, depth))
                except Unsatisfiable as error:
                    cause = error
        if not options:
            raise cause
        return either(dict.fromkeys(options))

    def listed(self, values: list[Any], depth: int) -> list[str]:
        scalars = [self.constant(value) for value in values if not isinstance(value, dict | list)]
        options = [self.lark.terminal(either(scalars))] if scalars else []
        shapes = [_shape(value) for value in values if isinstance(value, dict | list)]
        return options + [self.rule([shape], depth) for shape in shapes]

    def typed(self, kind: str, parts: list[Schema], depth: int) -> str:
        match kind:
            case "object":
                return object_rule(self, parts, depth)
            case "array":
                return self._array(parts, depth)
            case "string":
                return self.string(parts)
            case "number" | "integer":
                return self.number(parts, whole=kind == "integer")
        return self.lark.terminal('"true" | "false"' if kind == "boolean" else '"null"')

    def _array(self, parts: list[Schema], depth: int) -> str:
        marks, (least, most) = self.marks("[]", depth), self.counts(parts, "Items")
        leading = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        if any(part.get("uniqueItems") for part in parts):
            if not leading and (members := self._distinct_items(parts)) is not None:
                if least > len(members):
                    raise Unsatisfiable("minItems is more than there are unique items")
                return layout.each_once(self.lark, marks, members, least=least, most=most)
            self.exact = False
        rules = []  # For each leading item, and then for the rest.
        with suppress(Unsatisfiable):
            for index in range(leading + 1):
                rules.append(self.rule([_item(part, index) for part in parts], depth + 1))
        rest = rules.pop() if len(rules) > leading else None
        if rest is None and len(rules) < least:
            raise Unsatisfiable(f"no value fits item {len(rules)} of an array")
        return layout.in_order(self.lark, marks, rules, rest, least, most)

    def _distinct_items(self, parts: list[Schema]) -> list[Member] | None:
        values = self.finite([part.get("items", True) for part in parts])
        if values is None or any(isinstance(value, dict | list) for value in values):
            return None
        distinct = {(isinstance(value, bool), value): value for value in values}
        members = [Member(self.lark.terminal(self.constant(v))) for v in distinct.values()]
        return members if layout.can_track(members) else None


def _in_key_order(parts: list[Schema]) -> list[Schema]:
    """A schema that names a base before its own properties gets the base's keys first."""

    def follows_base(part: Schema) -> bool:
        keywords = [key for key in part if key in ("$ref", "allOf", "properties")]
        return "properties" in keywords[1:]

    extensions = [part for part in reversed(parts) if follows_base(part)]
    return [part for part in parts if not follows_base(part)] + extensions


def types_of(parts: list[Schema]) -> list[str]:
    allowed = set(_TYPES)
    for named in (part["type"] for part in parts if "type" in part):
        names = {named} if isinstance(named, str) else set(named)
        allowed &= names | {"integer"} if "number" in names else names
    if "number" in allowed:
        allowed.remove("integer")
    return [kind for kind in _TYPES if kind in allowed]


def _item(part: Schema, index: int) -> Any:
    leading = part.get("prefixItems", ())
    return leading[index] if index < len(leading) else part.get("items", True)


def _shape(value: dict[str, Any] | list[Any]) -> Schema:
    """A schema that only this array or object satisfies."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    members = {key: {"const": member} for key, member in value.items()}
    closed = {"required": list(members), "additionalProperties": False}
    return {"type": "object", "properties": members, **closed}
