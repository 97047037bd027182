"""Finds the terminals of a grammar that a greedy lexer might take too far.

It runs the lexer on all texts at once, in an automaton that allows more than the grammar: a rule
may return to any of its callers, counts are left out, and characters are told apart by their first
bytes only. The lexer has a choice wherever one byte can both extend a terminal and follow one.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from vllm_structured.gbnf.syntax import Character, Choice, Node, Reference, Repeat, Token


@dataclass(eq=False, kw_only=True)
class Terminal(Node):
    """Once it is split, `items` holds what stands for it."""

    body: Node


class OverBudget(Exception):
    pass


@dataclass
class Budget:
    steps: int

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise OverBudget


def greedy_terminals(
    start: Node, rules: dict[str, Node], sources: dict[str, Node], budget: Budget
) -> list[Terminal]:
    automaton = _Automaton(rules, sources, budget)
    entry = automaton.add(start, then=automaton.state(), terminal=None)
    greedy: dict[Terminal, None] = {}
    pending, seen = [frozenset([entry])], set[frozenset[int]]()
    while pending:
        extending, following = automaton.next_steps(pending.pop())
        for byte_class in _classes({step.first_bytes for step in (*extending, *following)}):
            budget.spend(len(extending) + len(following))
            extended = [step for step in extending if step.first_bytes & byte_class]
            followed = [step for step in following if step.first_bytes & byte_class]
            if followed:
                greedy |= dict.fromkeys(step.terminal for step in extended)
            if (states := frozenset(step.then for step in extended or followed)) not in seen:
                seen.add(states)
                pending.append(states)
    return list(greedy)


@dataclass(frozen=True, slots=True)
class _Step:
    first_bytes: int  # A bit for each.
    then: int
    terminal: Terminal


class _Automaton:
    def __init__(self, rules: dict[str, Node], sources: dict[str, Node], budget: Budget) -> None:
        self._sources = sources
        self._budget = budget
        self._jumps: list[list[int]] = []  # From each state, with no text.
        self._steps: dict[int, _Step] = {}
        self._inside: set[int] = set()  # Of terminals.
        self._ends = {name: (self.state(), self.state()) for name in rules}
        for name, (entry, exit) in self._ends.items():
            self._jumps[entry].append(self.add(rules[name], exit, terminal=None))

    def state(self, *jumps: int, inside: bool = False) -> int:
        self._budget.spend(2)
        self._jumps.append(list(jumps))
        if inside:
            self._inside.add(len(self._jumps) - 1)
        return len(self._jumps) - 1

    def add(self, node: Node, then: int, terminal: Terminal | None) -> int:
        """The state from which `node` leads to `then`."""
        inside = terminal is not None
        match node:
            case Terminal(items=[]):
                return self.state(self.add(node.body, self.state(then), terminal=node))
            case Character() if terminal is not None:
                entry = self.state(inside=True)
                self._steps[entry] = _Step(_first_bytes(node), then, terminal)
                return entry
            case Token():  # No terminal goes on past one, so the lexer starts anew.
                entry = self.state()
                self._steps[entry] = _Step(1 << 255, then, Terminal(body=node))
                return entry
            case Reference() if inside:
                return self.add(self._sources[node.name], then, terminal)
            case Reference():
                entry, exit = self._ends[node.name]
                self._jumps[exit].append(then)
                return entry
            case Choice():
                entries = [self.add(item, then, terminal) for item in node.items]
                return self.state(*entries, inside=inside)
            case Repeat():
                after = self.state(then, inside=inside)
                entry = self.add(node.items[0], after, terminal)
                if node.most is None or node.most > 1:
                    self._jumps[after].append(entry)
                return entry if node.least else self.state(entry, then, inside=inside)
        for item in reversed(node.items):
            then = self.add(item, then, terminal)
        return then

    def next_steps(self, states: Iterable[int]) -> tuple[list[_Step], list[_Step]]:
        """Those that extend the current terminals, and those that start the next ones."""
        within = self._reach([s for s in states if s in self._inside], stay_inside=True)
        exits = [state for state in (*within, *states) if state not in self._inside]
        beyond = self._reach(exits, stay_inside=False)
        extending = [self._steps[s] for s in within & self._inside if s in self._steps]
        return extending, [self._steps[state] for state in beyond if state in self._steps]

    def _reach(self, states: list[int], stay_inside: bool) -> set[int]:
        reached = set(states)
        while states:
            state = states.pop()
            if state in self._inside or not stay_inside:
                self._budget.spend(1 + len(self._jumps[state]))
                states += (new := [s for s in self._jumps[state] if s not in reached])
                reached.update(new)
        return reached


def _first_bytes(character: Character) -> int:
    bits = 0
    for ends in character.ranges:
        low, high = (chr(code).encode()[0] for code in ends)
        bits |= (2 << high) - (1 << low)
    return bits


def _classes(sets: Iterable[int]) -> list[int]:
    """The bytes that are in any of `sets`, grouped by which ones."""
    classes: list[int] = []
    covered = 0
    for members in sets:
        halves = (half for each in classes for half in (each & members, each & ~members))
        classes = [each for each in (*halves, members & ~covered) if each]
        covered |= members
    return classes
