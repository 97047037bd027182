"""A sequence's state in llguidance.

All copies of one `LLMatcher` share a lexer. It has a lock, its states count toward one limit, and
an error in it is for good. So each sequence has a build of the grammar to itself. When it ends,
another may take over that build, whose lexer has by then learnt the grammar's common states.
"""

from __future__ import annotations

import os
import re
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher

MAX_SPARES, SPARE_SECONDS = 256, 1.0  # Limits on the builds that are made ahead, for one grammar.
MAX_IDLE = 2  # Of a grammar's builds, those that outlast their sequences when none is waiting.
MAX_SURPLUS = 64  # Beyond those, the latest of all grammars', for the next wave of requests.
RETIRED_AFTER = 20_000  # Tokens, since a lexer only ever grows.


@cache
def _builders(process_id: int) -> ThreadPoolExecutor:
    """One for each process, as a fork leaves threads behind."""
    return ThreadPoolExecutor(4, "grammar")


@cache
def _executor(process_id: int) -> LLExecutor:
    return LLExecutor()


@dataclass
class _Build:
    start: LLMatcher  # It never advances.
    tokens: int = 0
    failed: bool = False


class MatcherPool:
    """One grammar's builds that no sequence holds. It has no lock, as finalizers use it."""

    def __init__(self, build: Callable[[], LLMatcher], surplus: deque[object]) -> None:
        """All pools share `surplus`, which keeps builds alive for as long as it has room."""
        self._build, self._keep_alive = build, surplus.append
        self._surplus: deque[weakref.ref[_Build]] = deque(maxlen=MAX_SURPLUS)
        began = time.thread_time()
        first = build()
        self._max_spares = int(
            min(MAX_SPARES, SPARE_SECONDS / max(time.thread_time() - began, 1e-6))
        )
        first.compute_bitmask()  # Some faults show only now.
        if first.is_error():
            raise _error(first)
        self._idle = deque([_Build(first)])
        self._waiting: weakref.WeakSet[_Lease] = weakref.WeakSet()

    def expect(self, lease: _Lease) -> None:
        self._waiting.add(lease)
        with suppress(IndexError):
            if len(self._idle) < len(self._waiting) and (build := self._surplus.pop()()):
                self._idle.append(build)
        if len(self._idle) < len(self._waiting) <= self._max_spares:
            _builders(os.getpid()).submit(self._make_spare)

    def take(self, lease: _Lease) -> _Build:
        self._waiting.discard(lease)
        try:
            return self._idle.pop()
        except IndexError:
            return self.new()

    def new(self) -> _Build:
        return _Build(self._build())

    def release(self, held: list[_Build]) -> None:
        self._idle.extend(b for b in held if not b.failed and b.tokens < RETIRED_AFTER)
        with suppress(IndexError):
            while len(self._idle) > len(self._waiting) + MAX_IDLE:
                if (build := self._idle.popleft()).tokens:
                    self._keep_alive(build)
                    self._surplus.append(weakref.ref(build))

    def _make_spare(self) -> None:
        if len(self._idle) < len(self._waiting):
            self._idle.appendleft(self.new())


class _Lease:
    """A sequence's hold on a build, which its forks share. A waiting one holds none yet."""

    def __init__(self, pool: MatcherPool) -> None:
        self._pool = pool
        self._held: list[_Build] = []
        self.is_inherited = False
        pool.expect(self)
        weakref.finalize(self, pool.release, self._held).atexit = False

    @property
    def build(self) -> _Build:
        if not self._held:
            self._held.append(self._pool.take(self))
            self.is_inherited = self._held[0].tokens > 0
        return self._held[0]

    def renew(self) -> None:
        self._held[0], self.is_inherited = self._pool.new(), False


class Matcher:
    def __init__(self, lease: _Lease, tokens: list[int]) -> None:
        self._lease = lease
        self._tokens = tokens
        self._build: _Build | None = None  # The one that `_state` is a copy of.
        self._state: LLMatcher
        self._mask: np.ndarray | None = None  # The next, if it was computed ahead.

    @property
    def active(self) -> Matcher:
        """The matcher that the next mask comes from. What wraps one has this too."""
        return self

    @staticmethod
    def batcher(constraints: Sequence[Any], words: int) -> None:
        """On llguidance's own threads. One that fails is left to `fill_mask`, which says why."""
        matchers = [each.active for each in constraints]
        if started := [each for each in matchers if each._build is not None]:
            masks = np.empty((len(started), words), np.int32)
            jobs = [(each._current(), row) for row, each in enumerate(started)]
            _executor(os.getpid()).unsafe_compute_mask_ptr(
                jobs, masks.ctypes.data, masks[0].nbytes, len(masks)
            )
            for each, mask in zip(started, masks, strict=True):
                each._mask = None if each._state.is_error() else mask

    @classmethod
    def start(cls, pool: MatcherPool) -> Matcher:
        return cls(_Lease(pool), [])

    def fill_mask(self, mask: np.ndarray) -> None:
        ahead, self._mask = self._mask, None
        if ahead is not None:
            mask.data[:] = ahead.data  # Unlike NumPy, this holds on to the interpreter's lock.
            return
        while True:
            state = self._current()
            state.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if not state.is_error():
                return
            self._recover()

    def fork(self) -> Matcher:
        forked = Matcher(self._lease, self._tokens.copy())
        if self._build is not None:
            forked._build, forked._state = self._build, self._state.deep_copy()
        return forked

    def advance(self, token: int) -> None:
        self._mask = None
        while not self._current().consume_token(token):
            self._recover()
        self._lease.build.tokens += 1
        self._tokens.append(token)

    def captures(self, eos: int) -> list[tuple[str, bytes]]:
        """What the grammar's named rules have matched, if the text ends here."""
        ended = self._current().deep_copy()
        ended.consume_token(eos)
        return ended.get_captures()

    def _current(self) -> LLMatcher:
        if self._build is not (build := self._lease.build):
            self._build, self._state = build, build.start.deep_copy()
            for token in self._tokens:
                self._state.consume_token(token)
        return self._state

    def _recover(self) -> None:
        """Go on with a new build, if what other sequences left in this one may be to blame."""
        self._lease.build.failed = True
        if not self._lease.is_inherited:
            raise _error(self._state)
        self._lease.renew()


def _error(matcher: LLMatcher) -> ValueError:
    # What follows the cause is a quotation of the grammar, as it was rewritten here.
    message = re.split(r"\n(?:<non-verbose/>|<backtrace>| *\d+ \| )", matcher.get_error())[0]
    message = re.sub(r"^at 1\(8\): ", "", message)  # Where a regex was put.
    if message.startswith("NoExtension"):
        message = "no text can satisfy it"
    return ValueError(message.strip())
