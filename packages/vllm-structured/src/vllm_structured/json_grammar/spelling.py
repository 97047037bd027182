"""The ways to write a character in a JSON string, as regexes."""

from functools import lru_cache

from vllm_structured.lark import CHARACTERS, Ranges, character_class, complement, overlap

_SHORT = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_UNESCAPED = complement([(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)])
# What JSON's writers give a \u escape, some of them for the sake of HTML.
_ESCAPED: Ranges = ((0, 0x1F), *((ord(c), ord(c)) for c in "\"&'+/<=>\\`"), (0x7F, 0x10FFFF))


@lru_cache(maxsize=4096)
def spellings(ranges: Ranges, escaped: Ranges = _ESCAPED) -> str:
    """Any one of these characters: as itself, or by an escape."""
    ranges = overlap(ranges, CHARACTERS)
    plain = character_class(overlap(ranges, _UNESCAPED))
    escapes = [code for c, code in _SHORT.items() if overlap(ranges, ((ord(c), ord(c)),))]
    coded = overlap(ranges, escaped)
    units = [_hex(low, high) for low, high in overlap(coded, ((0, 0xFFFF),))]
    for low, high in overlap(coded, ((0x10000, 0x10FFFF),)):
        units += _surrogate_pairs(low - 0x10000, high - 0x10000)
    if units:
        escapes.append(f"u(?:{'|'.join(units)})")
    return rf"(?:{plain}|\\(?:{'|'.join(escapes)}))" if escapes else plain


def literal(text: str) -> str:
    """A terminal's body for the string `text`, with its quotes."""
    return f'/"{"".join(spellings(((ord(c), ord(c)),)) for c in text)}"/'


def _surrogate_pairs(low: int, high: int) -> list[str]:
    return [
        rf"{_hex(0xD800 + first, 0xD800 + last)}\\u{_hex(0xDC00 + start, 0xDC00 + end)}"
        for (first, last), (start, end) in _split(low, high, 0x400)
    ]


def _hex(low: int, high: int, width: int = 4) -> str:
    if not width:
        return ""
    options = []
    for (first, last), (start, end) in _split(low, high, 16 ** (width - 1)):
        digits = "".join(f"{digit:x}" for digit in range(first, last + 1))
        options.append(
            f"[{digits}{digits.lstrip('0123456789').upper()}]{_hex(start, end, width - 1)}"
        )
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _split(low: int, high: int, base: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """A range, as ranges of quotients that each go with one range of remainders."""
    (first, start), (last, end) = divmod(low, base), divmod(high, base)
    if first == last:
        return [((first, last), (start, end))]
    pieces = []
    if start:
        pieces.append(((first, first), (start, base - 1)))
        first += 1
    if end < base - 1:
        pieces.append(((last, last), (0, end)))
        last -= 1
    return [*pieces, ((first, last), (0, base - 1))] if first <= last else pieces


# With every escape, for a string that nothing is matched against.
FREE_CHARACTER = spellings(CHARACTERS, escaped=CHARACTERS)
ANY_CHARACTER = spellings(CHARACTERS)
