"""Leaves a text free, except for what follows each trigger, such as the start of a tool call.

No grammar runs on the free text: its masks are known beforehand, and cost only a copy.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import numpy as np

from vllm.api import TagFormat, TokenConstraint, Vocabulary, allows, fork

MAX_PROBES = 512  # Masks that are worked out to learn how a token may go on past a trigger.
# Each trigger may take a grammar of its own. Past either limit, one grammar holds the whole text.
MAX_TRIGGERS, MAX_TRIGGER_BYTES = 8, 512

Start = Callable[[], TokenConstraint]


def spellings(format: Any, key: str) -> list[str]:
    """A format's text, or its list of them."""
    value = format.get(key, []) if isinstance(format, dict) else None
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"its {key} must be text, or a list of texts")
    return texts


def after_trigger(format: TagFormat, trigger: str) -> TagFormat:
    """What may follow `trigger` in a format of `triggered_tags`."""
    tags, triggers = [], tuple(spellings(format, "triggers"))
    for tag in format["tags"]:
        begins = spellings(tag, "begin")
        if not any(x.startswith(triggers) for x in begins):
            raise ValueError(f"its tag that begins {begins!r:.100} has no trigger")
        if rests := [x.removeprefix(trigger) for x in begins if x.startswith(trigger)]:
            tags.append(tag | {"begin": rests})
    if not tags:
        raise ValueError(f"none of its tags begins with the trigger {trigger!r:.100}")
    return {"type": "or", "elements": tags}


def free_triggers(format: TagFormat) -> list[str]:
    """Those of a format that is free text with any number of tags in it. For another, none."""
    options = "at_least_one", "stop_after_first", "excludes"
    if format.get("type") != "triggered_tags" or any(map(format.get, options)):
        return []
    triggers = spellings(format, "triggers")
    short = all(triggers) and len("".join(triggers).encode()) <= MAX_TRIGGER_BYTES
    few = len(triggers) <= MAX_TRIGGERS
    return triggers if few and short and isinstance(format.get("tags"), list) else []


class TriggerMasks:
    """What may be written outside tags: any token but one that ends a trigger and goes astray."""

    def __init__(
        self, starts: Mapping[str, Start], vocabulary: Vocabulary, spelling: "Spelling"
    ) -> None:
        self.starts = {trigger.encode(): start for trigger, start in starts.items()}
        self.pieces, self.eos, self.bytes = (
            vocabulary.pieces,
            vocabulary.eos_token_ids,
            spelling.bytes,
        )
        self.anything = spelling.anything
        begun = {trigger[:n] for trigger in self.starts for n in range(len(trigger))}
        self.whole = re.compile(b"|".join(map(re.escape, self.starts)))
        self.begun = re.compile(b"(?:%b)\\Z" % b"|".join(map(re.escape, begun)))
        self._probed: dict[tuple[bytes, bytes], tuple[TokenConstraint, np.ndarray]] = {}
        closers = {token for trigger in self.starts for token in spelling.going_past(trigger[-1])}
        self.banned = {}  # After each start of a trigger: the words of the mask that change.
        for text in begun:
            astray = (token for token in closers if self._goes_astray(text + self.pieces[token]))
            mask = ~vocabulary.mask(astray)
            self.banned[text] = (words := np.flatnonzero(mask != -1)), mask[words]
        self._probed.clear()
        self.usual = self.anything.copy()  # Where no trigger has begun.
        self.usual[self.banned[b""][0]] &= self.banned[b""][1]

    def _goes_astray(self, text: bytes) -> bool:
        found = self.whole.search(text)
        return bool(found and (more := text[found.end() :]) and not self._probe(found[0], more))

    def _probe(self, trigger: bytes, text: bytes) -> tuple[TokenConstraint, np.ndarray] | None:
        """The constraint after `text` and its mask, if that may follow the trigger."""
        if (trigger, text) not in self._probed:
            state: TokenConstraint | None = None
            if not text:
                state = self.starts[trigger]()
            elif (before := self._probe(trigger, text[:-1])) and len(self._probed) < MAX_PROBES:
                token = self.bytes.get(text[-1])
                if token is not None and allows(before[1], token) and (state := fork(before[0])):
                    state.advance(token)
            if state is None:
                return None
            state.fill_mask(mask := np.empty_like(self.anything))
            self._probed[trigger, text] = state, mask
        return self._probed[trigger, text]


class Spelling:
    """Facts of a vocabulary that every `TriggerMasks` needs."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pieces = pieces = vocabulary.pieces
        self.anything = vocabulary.mask(range(len(pieces)))
        self.bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self._going_past: dict[int, list[int]] = {}

    def going_past(self, byte: int) -> list[int]:
        """The tokens that have `byte` before their end."""
        if byte not in self._going_past:
            self._going_past[byte] = [t for t, x in enumerate(self._pieces) if byte in x[:-1]]
        return self._going_past[byte]


class AfterTriggers:
    """Holds what follows each trigger to its constraint, until that is satisfied."""

    def __init__(self, masks: TriggerMasks, optional: bool) -> None:
        """If `optional`, a constraint that fails leaves the rest of the text free."""
        self._masks, self._optional = masks, optional
        # Started now, since that has a grammar built for this sequence before a step needs it.
        started = {start: start() for start in dict.fromkeys(masks.starts.values())}
        self._fresh = {trigger: started[start] for trigger, start in masks.starts.items()}
        self._tag: TokenConstraint | None = None
        self._goes_on: np.ndarray | None = None  # Once the tag could end: what is still part of it.
        self._begun = b""  # The start of a trigger that the text ends with.

    @property
    def batcher(self) -> Any:
        return getattr(self._tag, "batcher", None)

    @property
    def active(self) -> Any:
        return cast(Any, self._tag).active

    def fill_mask(self, mask: np.ndarray) -> None:
        masks = self._masks
        if self._tag is not None:
            try:
                self._tag.fill_mask(mask)
            except ValueError:
                if not self._optional:
                    raise
                self._tag = None
            else:
                if not allows(mask, masks.eos[0]):
                    return
                self._goes_on = mask.copy()
        if self._begun:
            mask[:] = masks.anything
            words, kept = masks.banned[self._begun]
            mask[words] &= kept
        else:  # NumPy would let go of the interpreter's lock, which costs more than this copy.
            mask.data[:] = masks.usual.data

    def advance(self, token: int) -> None:
        masks, goes_on, self._goes_on = self._masks, self._goes_on, None
        if self._tag is not None:
            if goes_on is None or (allows(goes_on, token) and token not in masks.eos):
                self._tag.advance(token)
                return
            self._tag = None
        text = self._begun + masks.pieces[token]
        if found := masks.whole.search(text):
            self._tag, self._begun = fork(self._fresh[found[0]]), b""
            assert self._tag is not None
            for byte in text[found.end() :]:
                self._tag.advance(masks.bytes[byte])
        else:
            self._begun = begun[0] if (begun := masks.begun.search(text)) else b""

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._tag = self._tag and fork(self._tag)
        return forked
