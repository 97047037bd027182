"""Rewrites GBNF as Lark, with the same language.

GBNF has no lexer. llguidance has one, which takes the longest match and never goes back. With a
terminal for each character that does no harm, but masks are a hundred times slower. So each
stretch with no recursion in it starts as one terminal, and is split until the lexer has no choice
to make.
"""

from collections.abc import Iterable
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from vllm.api import Vocabulary
from vllm_structured.gbnf.lexing import Budget, OverBudget, Terminal, greedy_terminals
from vllm_structured.gbnf.syntax import (
    Character,
    Choice,
    Concatenation,
    Node,
    Reference,
    Repeat,
    Token,
    parse,
)
from vllm_structured.lark import EMPTY, LarkWriter, character_class, either, repeated

ANALYSIS_STEPS = 6_000_000  # A few seconds. Past it, every terminal is split.


def gbnf_to_lark(text: str, vocabulary: Vocabulary) -> str:
    sources = parse(text, vocabulary)
    if missing := {"root"}.union(*map(_names, sources.values())) - sources.keys():
        raise ValueError(f"the grammar has no rule {min(missing)!r}")
    grammar = _Grammar({name: _with_loop(name, body) for name, body in sources.items()})
    if isinstance(grammar.start.items[0], Terminal):  # Nothing follows it.
        return grammar.lark()
    budget = Budget(ANALYSIS_STEPS)
    try:
        while greedy := greedy_terminals(grammar.start, grammar.rules, grammar.sources, budget):
            grammar.split(greedy)
    except (OverBudget, RecursionError):
        while whole := grammar.longer_terminals():
            grammar.split(whole)
    return grammar.lark()


class _Grammar:
    """`start` and `rules` are made of terminals. The references inside those are to `sources`."""

    def __init__(self, sources: dict[str, Node]) -> None:
        self.sources = sources
        self._regular = _regular_rules(sources)
        self.rules: dict[str, Node] = {}
        self._pending: list[str] = []
        self.start = Concatenation([self._lexed(Reference(name="root"))])
        self._add_rules()

    def split(self, terminals: Iterable[Terminal]) -> None:
        for terminal in terminals:
            terminal.items = [self._opened(terminal.body)]
        self._add_rules()

    def longer_terminals(self) -> list[Terminal]:
        nodes = (node for rule in (self.start, *self.rules.values()) for node in rule.walk())
        whole = (node for node in nodes if isinstance(node, Terminal) and not node.items)
        return [terminal for terminal in whole if not isinstance(terminal.body, Character)]

    def lark(self) -> str:
        lark = LarkWriter()
        rule_names = {name: lark.reserve() for name in self.rules}
        terminal_names = {name: lark.reserve("T") for name in sorted(self._regular)}

        def spell(node: Node, names: dict[str, str]) -> str:
            named = lark.rule if names is rule_names else lark.terminal  # Brackets can't nest far.
            match node:
                case Terminal(items=[]):
                    return lark.terminal(spell(node.body, terminal_names))
                case Character():
                    return f"/{character_class(node.ranges)}/"
                case Reference():
                    return names[node.name]
                case Token():
                    spans = ",".join(f"{low}-{high}" for low, high in node.ranges)
                    return f"<[{'^' * node.negated}{spans}]>"
                case Repeat():
                    return named(repeated(spell(node.items[0], names), node.least, node.most))
                case Choice():
                    return named(either(spell(item, names) for item in node.items))
            return " ".join(spell(item, names) for item in node.items) or EMPTY

        for bodies, names in (self.rules, rule_names), (self.sources, terminal_names):
            for name, label in names.items():
                lark.define(label, spell(bodies[name], names))
        return lark.text(spell(self.start, rule_names))

    def _add_rules(self) -> None:
        while self._pending:
            if (name := self._pending.pop()) not in self.rules:
                self.rules[name] = self._lexed(self.sources[name])

    def _is_regular(self, node: Node) -> bool:
        return not any(
            isinstance(each, Token)
            or (isinstance(each, Reference) and each.name not in self._regular)
            for each in node.walk()
        )

    def _lexed(self, node: Node) -> Node:
        """`node`, with terminals that are as long as they can be."""
        if self._is_regular(node):
            return Terminal(body=node)
        if not isinstance(node, Concatenation | Choice):
            return self._opened(node)
        items: list[Node] = []
        for is_regular, run in groupby(node.items, self._is_regular):
            parts = list(run)
            items += [Terminal(body=type(node)(parts))] if is_regular else map(self._lexed, parts)
        return type(node)(items)

    def _opened(self, node: Node) -> Node:
        """`node`, with terminals for its parts."""
        match node:
            case Character():
                return Terminal(body=node)
            case Token():
                return Token(ranges=node.ranges, negated=node.negated)
            case Reference():
                self._pending.append(node.name)
                return Reference(name=node.name)
            case Repeat():
                return Repeat([self._lexed(node.items[0])], least=node.least, most=node.most)
            case Node(items=[only]):
                return self._opened(only)
        return type(node)([self._lexed(item) for item in node.items])


def _names(node: Node) -> set[str]:
    return {each.name for each in node.walk() if isinstance(each, Reference)}


def _regular_rules(rules: dict[str, Node]) -> set[str]:
    """Those that lead to no recursion, and to no token."""
    uses = {name: _names(body) for name, body in rules.items()}
    for name, body in rules.items():
        if any(isinstance(node, Token) for node in body.walk()):
            uses[name].add(name)
    order, found = TopologicalSorter(uses), set[str]()
    with suppress(CycleError):  # The rules that no cycle blocks still come.
        order.prepare()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found


def _with_loop(name: str, body: Node) -> Node:
    """`a ::= x a | y` as `x* y`, which may then be a terminal, and needs no stack."""
    loop, rest = _tail_split(name, body)
    if loop is None or rest is None:
        return body
    return Concatenation([Repeat([loop], least=0, most=None), rest])


def _tail_split(name: str, node: Node) -> tuple[Node | None, Node | None]:
    """`x` and `y` such that `node` is `x name | y`. None matches nothing."""
    match node:
        case Reference() if node.name == name:
            return Concatenation(), None
        case Repeat(least=0, most=1):
            loop, rest = _tail_split(name, Choice([node.items[0], Concatenation()]))
        case Choice():
            halves = zip(*(_tail_split(name, item) for item in node.items), strict=True)
            kept = ([each for each in half if each is not None] for half in halves)
            loop, rest = (Choice(options) if options else None for options in kept)
        case Concatenation(items=[*before, last]):
            loop, rest = (
                half and Concatenation([*before, half]) for half in _tail_split(name, last)
            )
        case _:
            loop = None
    return (None, node) if loop is None else (loop, rest)
