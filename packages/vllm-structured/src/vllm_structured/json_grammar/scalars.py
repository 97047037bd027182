"""The strings and numbers that several schemas all allow."""

import json
import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

from vllm.api import Schema
from vllm_structured.formats import FORMATS, VALIDATED_FORMATS
from vllm_structured.json_grammar import numbers
from vllm_structured.json_grammar.patterns import Pattern
from vllm_structured.json_grammar.spelling import ANY_CHARACTER, FREE_CHARACTER, literal
from vllm_structured.lark import LarkWriter, either

QUOTE = '/"/'
MAX_COUNTED = 2**20  # A greater limit on a length is left to validation.
MAX_LISTED = 1000  # Of multiples.


class Unsatisfiable(ValueError):
    """No value fits some part of a schema."""


class Scalars:
    def __init__(self, lark: LarkWriter) -> None:
        self.lark = lark
        self.exact = True
        self._patterns: dict[str, Pattern] = {}

    def counts(self, parts: list[Schema], noun: str) -> tuple[int, int | None]:
        """The range that `min{noun}` and `max{noun}` leave."""
        least = int(max((part.get(f"min{noun}", 0) for part in parts), default=0))
        most = min((part.get(f"max{noun}", math.inf) for part in parts), default=math.inf)
        if least > most:
            raise Unsatisfiable(f"min{noun} is greater than max{noun}")
        self.exact &= not MAX_COUNTED < most < math.inf
        return least, int(most) if most <= MAX_COUNTED else None

    def pattern(self, text: str) -> Pattern:
        if text not in self._patterns:
            self._patterns[text] = Pattern(text, self.lark)
        self.exact &= self._patterns[text].exact
        return self._patterns[text]

    def patterns_of(self, parts: list[Schema]) -> list[str]:
        patterns = [part["pattern"] for part in parts if "pattern" in part]
        for name in (part["format"] for part in parts if "format" in part):
            self.exact &= name not in VALIDATED_FORMATS
            if name in FORMATS:
                patterns.append(f"^(?:{FORMATS[name]})$")
        return list(dict.fromkeys(patterns))

    def string(self, parts: list[Schema], comparable: bool = False) -> str:
        """A terminal. If `comparable`, it has only the spellings that literals and patterns do."""
        least, most = self.counts(parts, "Length")
        conditions = [self.pattern(text).terminal for text in self.patterns_of(parts)]
        if least or most is not None or not conditions:
            character = ANY_CHARACTER if conditions or comparable else FREE_CHARACTER
            conditions.append(f"/{character}{{{least},{'' if most is None else most}}}/")
        return self.lark.terminal(f"{QUOTE} ({' & '.join(conditions)}) {QUOTE}")

    def constant(self, value: Any) -> str:
        """A terminal's body."""
        if isinstance(value, str):
            return literal(value)
        if value is None or isinstance(value, bool):
            return f'"{json.dumps(value)}"'
        return numbers.constant(value)

    def number(self, parts: list[Schema], whole: bool) -> str:
        """A terminal, or a rule."""
        bounds = numbers.Bounds.of(parts)
        step = _common_step(parts, whole)
        options = [numbers.integers(bounds.min_integer, bounds.max_integer)]
        if step is None and bounds.min_integer is None and bounds.max_integer is None:
            options = [numbers.ANY_NUMBER]
        elif step is None:
            options += [numbers.decimals(bounds), numbers.scientific(bounds)]
        elif (fraction := numbers.fractions_of(step)) is None:
            return self._multiples(bounds, step, whole)
        elif not whole:
            options.append(numbers.decimals(bounds, fraction))
        if not any(options):
            raise Unsatisfiable("no number lies between its minimum and its maximum")
        return self.lark.terminal(either(filter(None, options)))

    def _multiples(self, bounds: numbers.Bounds, step: Fraction, whole: bool) -> str:
        least, most = bounds.min_integer, bounds.max_integer
        if least is not None and most is not None and (most - least + 2) / step <= MAX_LISTED:
            values = [n * step for n in range((least - 1) // step, (most + 1) // step + 1)]
            spelled = [
                numbers.constant(int(value) if whole else _decimal(value))
                for value in values
                if (least <= value <= most if value.denominator == 1 else _within(value, bounds))
            ]
            if not spelled:
                raise Unsatisfiable("no multipleOf lies between its minimum and its maximum")
            return self.lark.terminal(either(spelled))
        # Only llguidance's own compiler can write a test of remainders. It holds bounds as doubles.
        integral = step.denominator == 1
        schema: Schema = {"type": "integer" if integral else "number"}
        schema["multipleOf"] = int(step) if integral else float(step)
        for keyword, bound, outward in ("minimum", least, -1), ("maximum", most, 1):
            if bound is not None and abs(bound) < 2**53:
                schema[keyword] = bound if integral or not bound else bound + outward
            self.exact &= integral and (bound is None or keyword in schema)
        schema["x-guidance"] = {"whitespace_flexible": False}
        rule = self.lark.rule(f"%json {json.dumps(schema)}")
        return self.lark.rule(rf"{rule} /\.0+/?") if integral and not whole else rule


def _common_step(parts: list[Schema], whole: bool) -> Fraction | None:
    steps = [Fraction(str(part["multipleOf"])) for part in parts if "multipleOf" in part]
    if whole:
        steps.append(Fraction(1))
    if not steps:
        return None
    numerator = math.lcm(*(step.numerator for step in steps))
    return Fraction(numerator, math.gcd(*(step.denominator for step in steps)))


def _decimal(value: Fraction) -> Decimal:
    return Decimal(value.numerator) / value.denominator


def _within(value: Fraction, bounds: numbers.Bounds) -> bool:
    return bounds.min_double <= float(value) <= bounds.max_double
