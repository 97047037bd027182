"""Requests made from the official clients' types, in pairs that differ in one field."""

import collections.abc
import types
from typing import Literal, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

_PLAIN = {
    str: ("sample", "some other and much longer words"),
    int: (2, 3),
    float: (2.0, 0.1),
    bool: (False, True),
}
_OBJECTS = {"type": "object"}, {"type": "string"}


def options(hint):
    """The members of a union, and each value of a `Literal`."""
    if get_origin(hint) in (Union, types.UnionType):
        return [x for each in get_args(hint) if each is not type(None) for x in options(each)]
    return [Literal[x] for x in get_args(hint)] if get_origin(hint) is Literal else [hint]


def item_type(hint):
    origin = get_origin(hint)
    is_list = origin in (list, collections.abc.Iterable, collections.abc.Sequence)
    return get_args(hint)[0] if is_list or "SequenceNotStr" in str(origin) else None


def sample(hint, other=False):
    """The least value of a type. With `other`, one with other texts and numbers."""
    hint = options(hint)[0]
    if is_typeddict(hint):
        marked, hints = get_type_hints(hint, include_extras=True), get_type_hints(hint)
        needed = [key for key, x in marked.items() if "Required[" in str(x) or key == "type"]
        return {key: sample(hints[key], other) for key in needed}
    if get_origin(hint) is Literal:
        return get_args(hint)[0]
    if item := item_type(hint):
        return [sample(item, other)]
    return _PLAIN.get(hint, _OBJECTS)[other]


class Walk:
    """Finds the fields that change nothing in `answer(request)`, which is None for a refusal."""

    def __init__(self, answer, is_excused):
        self._answer, self._is_excused, self._seen = answer, is_excused, set()
        self.noticed, self.unnoticed = [], []

    def through(self, holder_type, holder, place=lambda value: value, prefix=""):
        """`place` makes a request around a value of `holder_type`."""
        self._seen.add((holder_type, prefix.count(".") - 1))
        usual = self._answer(place(holder))
        for key, hint in get_type_hints(holder_type).items():
            if key in _tags(holder_type) or self._is_excused(name := prefix + key):
                continue
            known = len(self.noticed)
            answers = self._set(hint, lambda x, key=key: place({**holder, key: x}), name)
            changes = any(answer != usual for answer in answers) or len(self.noticed) > known
            (self.noticed if changes else self.unnoticed).append(name)

    def _set(self, hint, place, name):
        answers = []
        for kind in options(hint):
            if item := item_type(kind):
                answers += self._set(item, lambda value: place([value]), name)
                continue
            answers += [self._answer(place(sample(kind, other))) for other in (True, False)]
            if (
                is_typeddict(kind)
                and (kind, name.count(".")) not in self._seen
                and answers[-1] is not None
            ):
                tags = "".join(f":{sample(kind)[key]}" for key in _tags(kind)[-1:])
                self.through(kind, sample(kind), place, f"{name}{tags}.")
        return answers


def _tags(kind):
    """The keys that tell a union's members apart."""
    hints, least = get_type_hints(kind), sample(kind)
    return [key for key in ("type", "role") if key in least and len(options(hints[key])) == 1]
