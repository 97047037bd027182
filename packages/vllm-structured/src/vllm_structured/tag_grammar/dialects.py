"""Arguments that aren't JSON: XML parameters, Python's keywords, and Gemma's objects."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm.api import Schema, TagFormat
from vllm_structured import markup
from vllm_structured.json_grammar import layout
from vllm_structured.json_grammar.layout import Marks, Member
from vllm_structured.json_grammar.objects import closed_by_default, member_schemas
from vllm_structured.json_grammar.patterns import Pattern
from vllm_structured.json_grammar.scalars import Unsatisfiable
from vllm_structured.json_grammar.values import Values, types_of
from vllm_structured.lark import EMPTY, character_class, either, quoted
from vllm_structured.tag_grammar.texts import ANY, Texts

_OTHER_KEY = r"/[\w.-]+/"
_UNHELD = "patternProperties", "propertyNames", "minProperties", "maxProperties"
_PYTHON_STRING = r"/Q([^Q\\]|\\[^xuUN]|\\u[0-9a-fA-F]{4})*Q/"  # Q is either quote.
_NO_STRING = {"type": ["object", "array", "number", "boolean", "null"]}


class Dialect(Values, ABC):
    def __init__(self, texts: Texts, root: Schema) -> None:
        super().__init__(texts.lark, root, whitespace="", any_order=True)
        self.texts, self._root = texts, root

    @abstractmethod
    def arguments(self) -> str:
        """The rule for them all. Raises Unsatisfiable."""

    def _members(
        self, parts: list[Schema], marks: Marks, member: Callable[[str, list[Any]], str]
    ) -> str:
        """An object. `member` takes a key's rule and its value's schemas."""
        self.exact &= all(part.keys().isdisjoint(_UNHELD) for part in parts)
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        names = dict.fromkeys(x for part in parts for x in part.get("properties", ())) | required
        members, other = [], None
        for name in names:
            with suppress(*() if name in required else (Unsatisfiable,)):
                schemas = [each for part in parts for each in member_schemas(part, name)]
                members.append(Member(member(self.texts.literal(name), schemas), name in required))
        if not closed_by_default(parts):
            key = _OTHER_KEY + (f" & ~{either(map(quoted, names))}" if names else "")
            rest = (part for part in parts if "patternProperties" not in part)
            with suppress(Unsatisfiable):
                schemas = [part.get("additionalProperties", True) for part in rest]
                other = self.lark.rule(member(self.lark.terminal(key), schemas))
        return layout.any_order(self.lark, marks, members, other)

    def _of_root(self, marks: Marks, member: Callable[[str, list[Any]], str]) -> str:
        branches = list(self.branches([self._root]))
        self.exact &= all(self.constants(parts) is None for parts in branches)
        return either(self._members(parts, marks, member) for parts in branches)

    def _raw_string(self, parts: list[Schema]) -> str:
        """A terminal's body, for a string with no quotes and no escapes."""
        if (listed := self.constants(parts)) is not None:
            return either(quoted(value) for value in listed if isinstance(value, str))
        patterns = [Pattern(x, self.lark, character_class) for x in self.patterns_of(parts)]
        self.exact &= all(pattern.exact for pattern in patterns)
        conditions, (least, most) = [x.terminal for x in patterns], self.counts(parts, "Length")
        if least or most is not None:
            conditions.append(f"/(?s:.){{{least},{'' if most is None else most}}}/")
        return f"({' & '.join(conditions)})" if conditions else ANY


class _WithPythonConstants(Dialect, ABC):
    """Templates write True, False and None as Jinja prints them, and models learn that."""

    def constant(self, value: Any) -> str:
        also = f' | "{value}"' if value is None or isinstance(value, bool) else ""
        return f"({super().constant(value)}{also})"

    def typed(self, kind: str, parts: list[Schema], depth: int) -> str:
        if kind in ("boolean", "null"):
            values = (True, False) if kind == "boolean" else (None,)
            return self.lark.terminal(either(map(self.constant, values)))
        return super().typed(kind, parts, depth)


class XmlParameters(_WithPythonConstants):
    def __init__(
        self,
        texts: Texts,
        root: Schema,
        style: markup.Parameters,
        rule_of: Callable[[TagFormat], str],
    ) -> None:
        super().__init__(texts, root)
        self._style, self._rule_of = style, rule_of
        self._whitespace = None

    def arguments(self) -> str:
        gap = self._rule_of(markup.as_format(markup.GAP))
        return self._of_root(Marks(EMPTY, gap, EMPTY, gap, empty=EMPTY), self._parameter)

    def _parameter(self, key: str, schemas: list[Any]) -> str:
        style, texts = self._style, self.texts
        pad = "\n" * style.padded
        strings = [self._raw_string(x) for x in self.branches(schemas) if self._takes_strings(x)]
        if ANY in strings:
            options = [f"{self._opening(key, style.kinds[:1])} {texts.until(style.closing)}"]
        else:
            values = [
                f"{texts.literal(pad)} {texts.until(pad + style.closing, [style.closing], x)}"
                for x in strings
            ]
            options = [f"{self._opening(key, style.kinds[:1])} {value}" for value in values]
        if style.kinds or ANY not in strings:  # Or else any text is a value already.
            with suppress(*(Unsatisfiable,) if options else ()):
                value = f"{texts.literal(pad)} {self.rule([*schemas, _NO_STRING], 1)}"
                closing = f"{texts.literal(pad)} {texts.literal(style.closing)}"
                options.append(f"{self._opening(key, style.kinds[1:])} {value} {closing}")
        else:  # But the reader may take it for one of the other types, which are unchecked.
            self.exact &= all(types_of(x) == ["string"] for x in self.branches(schemas))
        return either(options)

    def _takes_strings(self, parts: list[Schema]) -> bool:
        if (listed := self.constants(parts)) is not None:
            return any(isinstance(value, str) for value in listed)
        return "string" in types_of(parts)

    def _opening(self, key: str, kinds: tuple[str, ...]) -> str:
        before, _, after = self._style.opening.partition("{name}")
        kind = markup.any_of(*map(markup.const, kinds))
        rules = (self._rule_of(markup.as_format(each, kind=kind)) for each in (before, after))
        return f" {key} ".join(rules)


class PythonKeywords(_WithPythonConstants):
    def arguments(self) -> str:
        return self._of_root(self.marks("()", 0), lambda key, x: f'{key} "=" {self.rule(x, 1)}')

    def constant(self, value: Any) -> str:
        also = f" | {quoted(repr(value))}" if isinstance(value, str) else ""
        return f"({super().constant(value)}{also})"

    def typed(self, kind: str, parts: list[Schema], depth: int) -> str:
        if kind != "string":
            return super().typed(kind, parts, depth)
        if (raw := self._raw_string(parts)) == ANY:
            return self.lark.terminal(either(_PYTHON_STRING.replace("Q", x) for x in "'\""))
        single = self.lark.terminal(rf""" "'" ({raw} & /[^'\\]*/) "'" """)
        return either([single, self.string(parts)])


class GemmaObjects(Dialect):
    """Keys are bare, and a string is written as it is, between two of one token."""

    def arguments(self) -> str:
        return self.rule([self._root], 0)

    def listed(self, values: list[Any], depth: int) -> list[str]:
        others = super().listed([value for value in values if not isinstance(value, str)], depth)
        strings = [quoted(value) for value in values if isinstance(value, str)]
        return [*others, self._string(either(strings))] if strings else others

    def typed(self, kind: str, parts: list[Schema], depth: int) -> str:
        if kind == "string":
            return self._string(self._raw_string(parts))
        if kind == "object":
            marks = self.marks("{}", depth)
            return self._members(
                parts, marks, lambda key, x: f"{key} {marks.colon} {self.rule(x, depth + 1)}"
            )
        return super().typed(kind, parts, depth)

    def _distinct_items(self, parts: list[Schema]) -> None:
        """They would be in JSON's spelling, so they are left to validation."""

    def _string(self, body: str) -> str:
        opening = self.texts.literal(markup.GEMMA_QUOTE)
        return self.lark.rule(f"{opening} {self.texts.until(markup.GEMMA_QUOTE, body=body)}")
