"""Rewrites a schema of any draft as one of draft 2020-12, with only the keywords that assert."""

import re
from typing import Any

from vllm.api import Schema, follow, subschemas

_ONE = (
    "items",
    "contains",
    "unevaluatedItems",
    "not",
    "if",
    "then",
    "else",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
)
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_VALUES = (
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
    "minItems",
    "maxItems",
    "uniqueItems",
    "minContains",
    "maxContains",
    "required",
    "dependentRequired",
    "minProperties",
    "maxProperties",
)


def modernize(schema: Schema) -> Schema:
    """In the result, each `$ref` is "#/$defs/" and a key of the root's `$defs`."""
    return _Rewriter(schema).result


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._refs_stand_alone = bool(re.search("draft-0[3-7]", str(root.get("$schema"))))
        self._keys: dict[int, str] = {}  # By the identity of what is referred to.
        self._pending: list[tuple[str, Any, Schema]] = []
        self.result = self._rewrite(root, resource=root)
        definitions = self.result["$defs"] = {}
        while self._pending:
            key, target, resource = self._pending.pop()
            definitions[key] = self._rewrite(target, resource)

    def _rewrite(self, node: Any, resource: Schema) -> Any:
        """What is no schema is kept as it is, for the validator to refuse."""
        if not isinstance(node, dict):
            return node
        if isinstance(node.get("$id"), str) and not node["$id"].startswith("#"):
            resource = node
        if "$ref" in node and self._refs_stand_alone:
            node = {"$ref": node["$ref"]}
        result: Schema = {}
        for key, value in _respelled(node).items():
            if key in ("$dynamicRef", "$recursiveRef"):
                raise ValueError(f"{key} is not supported. Use $ref")
            if key == "$ref":
                result[key] = f"#/$defs/{self._key(str(value), resource)}"
            elif key in _ONE:
                result[key] = self._rewrite(value, resource)
            elif key in _LISTS and isinstance(value, list):
                result[key] = [self._rewrite(each, resource) for each in value]
            elif key in _MAPS and isinstance(value, dict):
                result[key] = {name: self._rewrite(each, resource) for name, each in value.items()}
            elif key in (*_LISTS, *_MAPS, *_VALUES):
                result[key] = value
        return result

    def _key(self, ref: str, resource: Schema) -> str:
        if ref == "#" or ref.startswith("#/"):
            target = follow(resource, ref)
        else:
            anchored = (
                n for n in subschemas(resource) if ref in (f"#{n.get('$anchor')}", n.get("$id"))
            )
            target = next(anchored, None)
        if target is None:
            raise ValueError(f"$ref {ref!r:.100} points at nothing")
        if id(target) not in self._keys:
            self._keys[id(target)] = key = str(len(self._keys))
            self._pending.append((key, target, resource))
        return self._keys[id(target)]


def _respelled(node: Schema) -> Schema:
    node = dict(node)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("dependencies"), dict):
        for name, needs in node["dependencies"].items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            if isinstance(others := node.get(keyword, {}), dict):
                node[keyword] = others | {name: needs}
    if node.get("nullable") is True:  # OpenAPI 3.0's, as zod can write it.
        if isinstance(types := node.get("type"), str | list):
            node["type"] = [*([types] if isinstance(types, str) else types), "null"]
        if isinstance(values := node.get("enum"), list) and None not in values:
            node["enum"] = [*values, None]
    # OpenAPI's, as pydantic writes it. A tag that has a default is needed all the same.
    match node:
        case {"discriminator": {"propertyName": str(tag)}} if "oneOf" in node or "anyOf" in node:
            if isinstance(required := node.get("required", []), list):
                node["required"] = [*required, tag]
    for keyword in "required", "type":
        if isinstance(names := node.get(keyword), list) and all(isinstance(n, str) for n in names):
            node[keyword] = list(dict.fromkeys(names))
    if isinstance(node.get("required"), bool) and node.get("type", "object") != "object":
        del node["required"]  # A common slip, in a property's own schema.
    return node
