"""Helper processes, for work whose cost a request decides.

Native code can't be stopped at a time limit, a long chain of rules or of `$ref`s overflows its
stack, and Python code holds the lock that the engine's loop needs. In a helper, each costs only
the helper.
"""

import math
import os
import pickle
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import IO, Any

from vllm.api import start_child

MOST_IDLE = 2
PATIENCE = 0.1  # Seconds: about as long as it takes to start a helper.

_Helper = subprocess.Popen[bytes]


class TimeLimitError(Exception):
    """A call used up its CPU time, or waited too long for its turn."""


class CrashError(Exception):
    """A call ended its helper in any other way."""


class Helpers:
    """Calls the function that `factory(*arguments)` returns. Safe on any thread, and after a fork.

    `factory` is a name, such as "package.module:name", which only the helpers import. A call that
    finds all helpers busy waits for one, and soon starts another, up to `most`.
    """

    def __init__(
        self,
        factory: str,
        *arguments: Any,
        seconds: float,
        most: int,
        longest_wait: float = math.inf,
    ) -> None:
        self._setup = factory, arguments, min(seconds, 2**31 - 1)
        self._most = most
        self._longest_wait = min(longest_wait, 2**31 - 1)
        self._owner = os.getpid()
        self._changed = threading.Condition()
        self._idle: list[_Helper] = []
        self._busy = self._waiting = 0
        weakref.finalize(self, _stop_all, self._idle)

    def call(self, *arguments: Any) -> Any:
        """The function's ValueError is raised here, with only its message."""
        helper = self._take()
        try:
            helper = helper or self._start()
            if (answer := _ask(helper, arguments)) is None:
                timed_out = helper.wait() == -signal.SIGPROF
                raise TimeLimitError if timed_out else CrashError
        except BaseException:
            _stop_all([helper] if helper else [])
            self._give_back(None)
            raise
        self._give_back(helper)
        result, problem = answer
        if problem is not None:
            raise ValueError(problem)
        return result

    def close(self) -> None:
        _stop_all(self._idle)

    def _take(self) -> _Helper | None:
        if self._owner != os.getpid():  # Those are the parent's helpers.
            self._owner, self._changed = os.getpid(), threading.Condition()
            self._busy = self._waiting = 0
            _stop_all(self._idle)
        with self._changed:
            self._waiting += 1
            try:
                self._wait_for_turn()
            finally:
                self._waiting -= 1
            self._busy += 1
            helper = self._idle.pop() if self._idle else None
        if helper is not None and helper.poll() is not None:
            _stop_all([helper])
            return None
        return helper

    def _wait_for_turn(self) -> None:
        began = time.monotonic()
        while self._busy and not self._idle:
            waited = time.monotonic() - began
            if self._busy < self._most and waited >= PATIENCE * self._busy:
                return
            if waited > self._longest_wait:
                raise TimeLimitError
            self._changed.wait(PATIENCE)

    def _give_back(self, helper: _Helper | None) -> None:
        with self._changed:
            self._busy -= 1
            if helper is not None and len(self._idle) < MOST_IDLE + self._waiting:
                self._idle.append(helper)
                helper = None
            self._changed.notify()
        _stop_all([helper] if helper else [])

    def _start(self) -> _Helper:
        helper = start_child(
            __name__,
            defaults={"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if _ask(helper, self._setup) is None:
            _stop_all([helper])
            raise RuntimeError("A helper process for structured output failed to start.")
        return helper


def _ask(helper: _Helper, message: object) -> Any:
    """The answer, or None if the helper didn't live to give it."""
    assert helper.stdin and helper.stdout
    with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
        _send(helper.stdin, message)
        return pickle.load(helper.stdout)
    return None


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _stop_all(helpers: list[_Helper]) -> None:
    while helpers:
        with suppress(BrokenPipeError), helpers.pop() as helper:
            helper.kill()  # This spares one that isn't this process's child.


def _stack_bytes() -> int:
    """Less than any of the parent's threads has, as glibc sizes those."""
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    usual = 2**21 if limit == resource.RLIM_INFINITY else min(limit, 2**23)
    return usual // 2**16 * 3 * 2**14


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A backend may print.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    factory, arguments, seconds = pickle.load(sys.stdin.buffer)
    function = pkgutil.resolve_name(factory)(*arguments)
    _send(answers, True)

    def attempt(*arguments: Any) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that load changes nothing.
        answer: tuple[Any, str | None]
        try:
            answer = function(*arguments), None
        except RecursionError:
            answer = None, "it nests too deeply"
        except BaseException as error:  # A panic in Rust is no `Exception`.
            answer = None, str(error) or type(error).__name__
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(answers, answer)

    sys.setrecursionlimit(5000)
    threading.stack_size(_stack_bytes())
    with suppress(EOFError):  # This thread only reads, so the parent's end is seen at once.
        while True:
            threading.Thread(target=attempt, args=pickle.load(sys.stdin.buffer)).start()
    os._exit(0)


if __name__ == "__main__":
    _serve()
