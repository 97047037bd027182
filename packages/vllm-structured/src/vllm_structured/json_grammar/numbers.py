"""The spellings of the numbers in a range, as the bodies of terminals.

A number with a fraction or an exponent is in range if the double that it is read as is.
"""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from vllm.api import Schema
from vllm_structured.lark import either

ANY_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?/"

_WHOLE = "/0|[1-9][0-9]*/"
_DECIMAL = r"/(0|[1-9][0-9]*)\.[0-9]+/"
_MANTISSA = r"/[1-9](\.[0-9]+)?/"
_ANY_FRACTION = r"(\.[0-9]+)?"
_MIN_EXPONENT, _MAX_EXPONENT = -324, 308


@dataclass(frozen=True)
class Bounds:
    """The least and greatest integer, and double, that some schemas all allow."""

    min_integer: int | None
    max_integer: int | None
    min_double: float
    max_double: float

    @classmethod
    def of(cls, parts: Iterable[Schema]) -> "Bounds":
        lows, highs = [], []  # Highs are negated, so that they are treated like lows.
        for part in parts:
            lows += _limits(part.get("minimum"), part.get("exclusiveMinimum"), sign=1)
            highs += _limits(part.get("maximum"), part.get("exclusiveMaximum"), sign=-1)
        return cls(
            min_integer=max(integer for integer, _ in lows) if lows else None,
            max_integer=-max(integer for integer, _ in highs) if highs else None,
            min_double=max((double for _, double in lows), default=-math.inf),
            max_double=-max((double for _, double in highs), default=-math.inf),
        )


def integers(least: int | None, most: int | None) -> str | None:
    """None if there are none."""
    low, high = (None if bound is None else Decimal(bound) for bound in (least, most))
    return _signed(low, high, lambda low, high: _between(_WHOLE, low, high), minus_zero=False)


def decimals(bounds: Bounds, fraction: str | None = None) -> str | None:
    """Those with a point and digits that match the regex `fraction`, or else with any."""
    form = _DECIMAL if fraction is None else rf"/(0|[1-9][0-9]*)\.({fraction})/"
    return _doubles(bounds, lambda low, high: _between(form, low, high))


def scientific(bounds: Bounds) -> str | None:
    """Those with an exponent, and one digit before any point. Other forms aren't regular."""
    return _doubles(bounds, _scientific)


def constant(value: int | float | Decimal) -> str:
    if isinstance(value, int):
        return f'"{value}"'
    exact = Decimal(str(value))
    whole, _, fraction = f"{exact:f}".partition(".")
    if fraction := fraction.rstrip("0"):
        spellings = [rf"/{whole}\.{fraction}0{{0,3}}/"]
    else:  # From 2**53 on, its shortest digits may be another integer's.
        spellings = [f'"{int(value)}"', rf"/{whole}\.0{{1,3}}/"]
    if "e" in repr(float(value)):
        mantissa, exponent = repr(float(value)).split("e")
        spellings.append(f'"{mantissa}" {_exponents(int(exponent), int(exponent))}')
    return either(spellings)


def fractions_of(step: Fraction) -> str | None:
    """A regex for the digits after the point in any multiple of `step`, where that is short."""
    if step.numerator != 1:
        return None
    places = len(str(step.denominator)) - 1
    if step.denominator == 10**places:
        return f"[0-9]{{1,{places}}}0*" if places else "0+"
    if step.denominator > 1000:
        return None
    multiples = (Decimal(n) / step.denominator for n in range(1, step.denominator))
    return f"({'|'.join(['0', *(f'{each:f}'[2:] for each in multiples)])})0*"


def _limits(inclusive: float | None, exclusive: float | None, sign: int) -> list[tuple[int, float]]:
    limits = []
    if inclusive is not None:
        limits.append((math.ceil(sign * inclusive), _double_from(sign * inclusive, strictly=False)))
    if exclusive is not None:
        bound = sign * exclusive
        limits.append((math.floor(bound) + 1, _double_from(bound, strictly=True)))
    return limits


def _double_from(bound: float, strictly: bool) -> float:
    double = float(max(-sys.float_info.max, min(bound, sys.float_info.max)))
    falls_short = double <= bound if strictly else double < bound
    return math.nextafter(double, math.inf) if falls_short else double


_Magnitudes = Callable[[Decimal, Decimal | None], str]


def _doubles(bounds: Bounds, magnitudes: _Magnitudes) -> str | None:
    least, most = bounds.min_double, bounds.max_double
    if least == math.inf or most == -math.inf:
        return None
    low, high = (None if math.isinf(bound) else Decimal(repr(bound)) for bound in (least, most))
    return _signed(low, high, magnitudes, minus_zero=True)


def _signed(
    low: Decimal | None, high: Decimal | None, magnitudes: _Magnitudes, minus_zero: bool
) -> str | None:
    if low is not None and high is not None and low > high:
        return None
    options = []
    if high is None or high >= 0:
        start = low if low is not None and low > 0 else Decimal(0)
        options.append(magnitudes(start, None if high is None else high.copy_abs()))
    if low is None or low < 0:
        nearest = Decimal(0 if minus_zero else 1)
        start = high.copy_abs() if high is not None and high < 0 else nearest
        options.append(f'"-" {magnitudes(start, None if low is None else low.copy_abs())}')
    return either(options)


def _scientific(low: Decimal, high: Decimal | None) -> str:
    if high == 0:
        return either([])
    least = low.adjusted() if low else _MIN_EXPONENT
    most = _MAX_EXPONENT if high is None else high.adjusted()
    first, last = low.scaleb(-least), None if high is None else high.scaleb(-most)
    if least == most:
        return f"({_between(_MANTISSA, first, last)} {_exponents(least, most)})"
    options = [
        f"{_between(_MANTISSA, first, None)} {_exponents(least, least)}",
        f"{_between(_MANTISSA, Decimal(0), last)} {_exponents(most, most)}",
    ]
    if most - least > 1:
        options.append(f"{_MANTISSA} {_exponents(least + 1, most - 1)}")
    return either(options)


def _exponents(least: int, most: int) -> str:
    options = []
    if most >= 0:
        options.append(rf"/[eE]\+?0?/ {_between(_WHOLE, Decimal(max(least, 0)), Decimal(most))}")
    if least < 0:
        options.append(f"/[eE]-0?/ {_between(_WHOLE, Decimal(max(-most, 1)), Decimal(-least))}")
    return either(options)


def _between(form: str, low: Decimal, high: Decimal | None) -> str:
    """The unsigned numbers of that form from `low` to `high`."""
    conditions = [form]
    if low:
        conditions.append(f"/{_at_least(*_digits(low))}/")
    if high is not None:
        conditions.append(f"/{_at_most(*_digits(high))}/")
    return f"({' & '.join(conditions)})"


def _digits(bound: Decimal) -> tuple[str, int, str]:
    """Its whole part, the count of zeros after the point, and the digits after those."""
    whole, _, fraction = f"{bound:f}".partition(".")
    fraction = fraction.rstrip("0")
    rest = fraction.lstrip("0")
    return whole, len(fraction) - len(rest), rest


def _at_least(whole: str, zeros: int, rest: str) -> str:
    size = len(whole)
    greater = [f"{start}[0-9]{{{size - length}}}" for start, length in _above(whole)]
    greater.append(f"[0-9]{{{size + 1},}}")
    options = [f"({'|'.join(greater)}){_ANY_FRACTION}"]
    if not rest:
        return "|".join([*options, f"{whole}{_ANY_FRACTION}"])
    if zeros:
        options.append(rf"{whole}\.0{{0,{zeros - 1}}}[1-9][0-9]*")
    starts = [rest, *(start for start, _ in _above(rest))]
    return "|".join([*options, rf"{whole}\.0{{{zeros}}}({'|'.join(starts)})[0-9]*"])


def _at_most(whole: str, zeros: int, rest: str) -> str:
    size = len(whole)
    less = [f"{start}[0-9]{{{size - length}}}" for start, length in _below(whole)]
    if size > 1:
        less.append(f"[0-9]{{1,{size - 1}}}")
    options = [f"({'|'.join(less)}){_ANY_FRACTION}"] if less else []
    options.append(rf"{whole}(\.0+)?")
    if rest:
        endings = [f"{start}[0-9]*" for start, _ in _below(rest)]
        endings += [rest[:length] for length in range(1, len(rest))]
        options.append(rf"{whole}\.0{{{zeros}}}({'|'.join(endings)}|{rest}0*)")
    return "|".join(options)


def _above(digits: str) -> list[tuple[str, int]]:
    """A regex and a length for each way to start as `digits` do, and then exceed them."""
    return [(f"{digits[:i]}[{int(d) + 1}-9]", i + 1) for i, d in enumerate(digits) if d != "9"]


def _below(digits: str) -> list[tuple[str, int]]:
    return [(f"{digits[:i]}[0-{int(d) - 1}]", i + 1) for i, d in enumerate(digits) if d != "0"]
