"""From each type of format to its rule."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from vllm.api import Grammar, TagFormat, Vocabulary, subformats
from vllm_structured.json_grammar.scalars import Unsatisfiable
from vllm_structured.json_grammar.values import Values
from vllm_structured.lark import EMPTY, LarkWriter, either, regex_terminal, repeated
from vllm_structured.markup import XML_STYLES, Parameters
from vllm_structured.schema_drafts import modernize
from vllm_structured.tag_grammar.dialects import (
    Dialect,
    GemmaObjects,
    PythonKeywords,
    XmlParameters,
)
from vllm_structured.tag_grammar.texts import Texts
from vllm_structured.triggers import after_trigger, spellings
from vllm_structured.validation import validator

_DIALECTS: dict[str, type[Dialect]] = {"gemma": GemmaObjects, "python": PythonKeywords}
_UNBUILT = "max_tokens", "max_chars", "max_whitespace_cnt"
_FREE = "any_text", "triggered_tags"


def tag_to_lark(
    grammar: Grammar, vocabulary: Vocabulary, to_lark: Callable[[str], str]
) -> tuple[str, bool]:
    """The grammar, and whether it is exact. `to_lark` takes a grammar as a user writes it.

    What an inexact schema matched is captured, under its format's place in `subformats`.
    """
    root = json.loads(grammar.text)
    formats = _Formats(root, Texts(LarkWriter(), vocabulary), grammar.whitespace, to_lark)
    return formats.lark.text(formats.rule(root)), formats.exact


class _Formats:
    def __init__(
        self, root: TagFormat, texts: Texts, whitespace: str | None, to_lark: Callable[[str], str]
    ) -> None:
        self.lark, self.exact = texts.lark, True
        self._texts, self._whitespace, self._to_lark = texts, whitespace, to_lark
        nodes = enumerate(subformats(root))
        self._places = {id(node["json_schema"]): n for n, node in nodes if "json_schema" in node}

    def rule(self, format: Any, ends: Sequence[str] = ()) -> str:
        """`format`, and then one of `ends` if there are any. Free text stops at the first."""
        texts = self._texts
        if isinstance(format, dict) and (
            unbuilt := [x for x in _UNBUILT if format.get(x) is not None]
        ):
            raise ValueError(f"its {unbuilt[0]} is not supported")
        match format:
            case {"type": "any_text"}:
                return self._free(_texts_of(format, "excludes"), ends)
            case {"type": "triggered_tags", "tags": list()}:
                return self._triggered(format, ends)
            case {"type": "sequence", "elements": list(elements)} if elements:
                return self._sequence(elements, ends)
            case {"type": "or", "elements": list(elements)}:
                return self.lark.rule(either(self.rule(each, ends) for each in elements))
            case {"type": "optional", "content": content} if ends:
                return either([self.rule(content, ends), *map(texts.literal, ends)])
        body = self._closed(format)
        return f"{body} {either(map(texts.literal, ends))}" if ends else body

    def _closed(self, format: Any) -> str:
        """Of a format that doesn't depend on what follows it."""
        match format:
            case {"type": "const_string", "value": str(text)}:
                return self._texts.literal(text)
            case {"type": "sequence", "elements": []}:
                return EMPTY
            case {"type": "regex", "pattern": str(pattern)}:
                return self.lark.terminal(regex_terminal(pattern))
            case {"type": "grammar", "grammar": str(text)}:
                return self.lark.rule(f"%lark {{\n{self._to_lark(text)}\n}}")
            case {"type": "json_schema", "json_schema": dict() | True} if not format.get(
                "excludes"
            ):
                return self._schema(format)
            case {"type": "qwen_xml_parameter", "json_schema": dict() | True}:
                return self._schema(format | {"style": "qwen_xml"})
            case {"begin": str() | list(), "content": content, "end": str() | list()}:
                ends = spellings(format, "end")
                begin = either(map(self._texts.literal, spellings(format, "begin")))
                return self.lark.rule(f"{begin} {self.rule(content, ends if any(ends) else ())}")
            case {"type": "tags_with_separator", "tags": list(tags), "separator": between}:
                tag = self.lark.rule(either(map(self.rule, tags)))
                between = (
                    self._texts.literal(between) if isinstance(between, str) else self.rule(between)
                )
                body = tag if format.get("stop_after_first") else f"{tag} ({between} {tag})*"
                return f"({body})" + "?" * (not format.get("at_least_one"))
            case {"type": "optional" | "plus" | "star" as kind, "content": content}:
                return f"({self.rule(content)})" + {"optional": "?", "plus": "+", "star": "*"}[kind]
            case {"type": "repeat", "min": int(least), "max": int(most), "content": content}:
                return repeated(
                    self.lark.rule(self.rule(content)), least, None if most < 0 else most
                )
            case {"type": "token", "token": int(token)} if token in self._texts.special.values():
                return f"<[{token}]>"
            case {"type": "token", "token": str(text)}:
                return self._texts.literal(text)
        raise ValueError(f"its format {json.dumps(format):.100} is not valid, or not supported")

    def _sequence(self, elements: list[Any], ends: Sequence[str]) -> str:
        rules, pending = [], elements[::-1]
        while pending:
            match pending.pop(), pending[-1:]:
                case {"type": kind} as free, [{"type": "const_string", "value": str(end)}] if (
                    kind in _FREE and end
                ):
                    pending[-1] = {"type": "sequence", "elements": []}
                    rules.append(self.rule(free, [end]))
                case format, following:
                    rules.append(self.rule(format, () if following else ends))
        return self.lark.rule(" ".join(rules))

    def _free(self, excluded: Sequence[str], ends: Sequence[str]) -> str:
        if not ends:
            return self._texts.free(excluded)
        return either(self._texts.until(end, [*excluded, *ends]) for end in ends)

    def _triggered(self, format: TagFormat, ends: Sequence[str]) -> str:
        texts, triggers = self._texts, _texts_of(format, "triggers")
        stops = [*triggers, *_texts_of(format, "excludes")]
        rests = {x: self.lark.rule(self.rule(after_trigger(format, x))) for x in triggers}
        later = either(f"{texts.until(x, [*stops, *ends])} {rest}" for x, rest in rests.items())
        first = either(f"{texts.literal(x)} {rest}" for x, rest in rests.items())
        end, tail = either(map(texts.literal, ends)) if ends else EMPTY, self._free(stops, ends)
        match bool(format.get("at_least_one")), bool(format.get("stop_after_first")):
            case True, True:
                return self.lark.rule(f"{first} {end}")
            case True, False:
                return self.lark.rule(f"{first} {later}* {tail}")
            case False, True:
                return self.lark.rule(f"{later} {end} | {tail}")
        return self.lark.rule(f"{later}* {tail}")

    def _schema(self, format: TagFormat) -> str:
        strict, style = format.get("strict", True), format.get("style", "json")
        try:
            schema = modernize(format["json_schema"] if format["json_schema"] is not True else {})
            validator(schema, counts=False)
            rule, exact = self._values(schema, style, bool(format.get("any_order")))
        except ValueError as error:
            if not strict:
                return self._values(modernize({"type": "object"}), style, True)[0]
            cause = (
                f"no value can satisfy it: {error}" if isinstance(error, Unsatisfiable) else error
            )
            where = f"for the tool {format['name']!r:.100}, " if "name" in format else ""
            raise ValueError(f"{where}{cause}") from None
        if exact or not strict or (style != "json" and "name" in format):
            return rule
        if style != "json":
            raise ValueError("a schema in it has keywords that only the json style can enforce")
        self.exact, name, place = (
            False,
            self.lark.reserve(),
            self._places[id(format["json_schema"])],
        )
        self.lark.define(f'{name}[capture="{place}"]', rule)
        return name

    def _values(self, schema: Any, style: Any, any_order: bool) -> tuple[str, bool]:
        if style == "json":
            values = Values(self.lark, schema, self._whitespace, any_order)
            return values.rule([schema], depth=0), values.exact
        dialect: Dialect
        if isinstance(style, dict):
            dialect = XmlParameters(self._texts, schema, Parameters(**style), self.rule)
        elif style in XML_STYLES:
            dialect = XmlParameters(self._texts, schema, XML_STYLES[style], self.rule)
        elif style in _DIALECTS:
            dialect = _DIALECTS[style](self._texts, schema)
        else:
            known = ", ".join(["json", *XML_STYLES, *_DIALECTS])
            raise ValueError(f"the style {style!r:.100} is none of {known}")
        return dialect.arguments(), dialect.exact


def _texts_of(format: TagFormat, key: str) -> list[str]:
    if not all(texts := spellings(format, key)):
        raise ValueError(f"its {key} may not be empty")
    return texts
