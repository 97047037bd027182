"""The punctuation of arrays and objects, and the orders that their members may come in."""

from dataclasses import dataclass

from llguidance import regex_to_lark

from vllm_structured.lark import LarkWriter, either, repeated

# The longest indentation inside one, two and three brackets, and inside more. Without a bound, a
# model that wants to write something else writes whitespace for ever.
INDENTS = (8, 16, 24, 256)
PARAMETER_BITS = 64  # Of a rule in llguidance.


@dataclass(frozen=True)
class Marks:
    """Terminals that include the gaps beside them."""

    opening: str
    comma: str
    colon: str
    closing: str
    empty: str  # Both brackets, as a sequence.

    @classmethod
    def of(cls, lark: LarkWriter, brackets: str, depth: int, whitespace: str | None) -> "Marks":
        """`whitespace` is as in `Grammar`."""
        if whitespace is None:
            outer = after = rf"/( {{1,2}}|\t|(\r?\n){{1,2}}[ \t]{{0,{INDENTS[depth]}}})?/"
        elif whitespace:
            pattern = regex_to_lark(whitespace, "")
            outer = after = lark.terminal(rf"(/{pattern}/ & /[ \t\r\n]*/)?")
        else:
            outer, after = '""', '" "?'
        opening = lark.terminal(f'"{brackets[0]}" {outer}')
        return cls(
            opening=opening,
            comma=lark.terminal(f'{outer} "," {after}'),
            colon=lark.terminal(f'{outer} ":" {after}'),
            closing=lark.terminal(f'{outer} "{brackets[1]}"'),
            empty=f'{opening} "{brackets[1]}"',
        )


@dataclass(frozen=True)
class Member:
    body: str
    required: bool = False


def in_order(
    lark: LarkWriter, marks: Marks, first: list[str], rest: str | None, least: int, most: int | None
) -> str:
    """From `least` to `most` members: those of `first` in turn, and then any number like `rest`."""
    if rest is not None and not first:
        first = [rest]
    first = first[:most]
    tail = ""
    if rest is not None:
        further = None if most is None else most - len(first)
        tail = repeated(f"{marks.comma} {rest}", max(least - len(first), 0), further)
    certain = max(least, 1)
    for member in reversed(first[certain:]):
        tail = lark.link(f"{marks.comma} {member} {tail}") + "?"
    head = f" {marks.comma} ".join(first[:certain])
    options = [f"{marks.opening} {head} {tail} {marks.closing}"] if first else []
    return either([*options, marks.empty] if least == 0 else options)


def can_track(members: list[Member]) -> bool:
    """Whether `each_once` takes these."""
    required = sum(member.required for member in members)
    return (required.bit_length() or 1) + len(members) - required <= PARAMETER_BITS


def each_once(
    lark: LarkWriter,
    marks: Marks,
    members: list[Member],
    other: str | None = None,
    least: int = 0,
    most: int | None = None,
) -> str:
    """Each member may come once the required ones before it have, and `other` once all have.

    `least` and `most` count optional members. The rules' parameter holds how many required ones
    have come, and above that a bit for each optional one.
    """
    required = sum(member.required for member in members)
    width = required.bit_length() or 1
    count, seen = f"[0:{width}]", f"[{width}:{PARAMETER_BITS}]"
    complete = f"eq({count}, {required})"
    moves = []  # A member, its effect on the parameter, and when it may come.
    before, bit = 0, width
    for member in members:
        if member.required:
            moves.append((member.body, f"incr({count})", f"eq({count}, {before})"))
            before += 1
        elif most != 0:
            condition = f"and(ge({count}, {before}), bit_clear({bit}))"
            if most is not None and most < PARAMETER_BITS:
                condition = f"and({condition}, bit_count_lt({seen}, {most}))"
            moves.append((member.body, f"set_bit({bit})", condition))
            bit += 1
    if other is not None:
        moves.append((other, "_", complete))
    first, later = lark.reserve(), lark.reserve()
    ending = f"{marks.closing} %if and({complete}, bit_count_ge({seen}, {least}))"
    options = [f"{body} {later}::{effect} %if {condition}" for body, effect, condition in moves]
    lark.define(f"{later}::_", "\n | ".join([*(f"{marks.comma} {x}" for x in options), ending]))
    whole = [marks.empty] if required == least == 0 else []
    if options:
        lark.define(f"{first}::_", "\n | ".join(options))
        whole.append(f"{marks.opening} {first}::0")
    return either(whole)


def any_order(lark: LarkWriter, marks: Marks, members: list[Member], other: str | None) -> str:
    """Each member once at most, and any number like `other`. Too many to track come in order."""
    if not 0 < len(members) <= PARAMETER_BITS:
        return skipping(lark, marks, members, other)
    members = sorted(members, key=lambda member: not member.required)
    required, first, later = sum(x.required for x in members), lark.reserve(), lark.reserve()
    options = [
        f"{member.body} {later}::set_bit({bit}) %if bit_clear({bit})"
        for bit, member in enumerate(members)
    ]
    options += [f"{other} {later}::_"] if other else []
    ending = marks.closing + (f" %if is_ones([0:{required}])" if required else "")
    whole = [] if required else [marks.empty]
    lark.define(f"{first}::_", "\n | ".join(options))
    lark.define(f"{later}::_", "\n | ".join([*(f"{marks.comma} {x}" for x in options), ending]))
    return either([*whole, f"{marks.opening} {first}::0"])


def skipping(lark: LarkWriter, marks: Marks, members: list[Member], other: str | None) -> str:
    """`members` in order, less any optional ones, and then any number like `other`."""
    later = lark.rule(f"({marks.comma} {other})* {marks.closing}") if other else marks.closing
    starts = [f"{other} {later}"] if other else []
    for member in reversed(members):
        if member.required:
            starts.clear()
        starts.append(f"{member.body} {later}")
        later = lark.link(f"({marks.comma} {member.body}){'?' * (not member.required)} {later}")
    options = [f"{marks.opening} {either(starts)}"] if starts else []
    return either(options if any(m.required for m in members) else [*options, marks.empty])
