"""Tries each new grammar in a helper process first.

Native code can't be stopped at a time limit, and a long chain of rules or of `$ref`s overflows its
stack. In a helper, either costs only the helper.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

from vllm.children import start_child
from vllm.structured.backend import Grammar, GrammarBackend
from vllm.structured.vocabulary import Vocabulary

MOST_HELPERS = 4
STACK_BYTES = 2**20  # Less than any thread has that will use the grammar.


class Trials:
    """Safe on any thread. One helper stays, idle, between trials."""

    def __init__(self, backend: type[GrammarBackend], vocabulary: Vocabulary, seconds: int) -> None:
        self._setup = backend, vocabulary.reduced(), min(seconds, 2**31 - 1)
        self._seconds = seconds
        self._slots = threading.Semaphore(MOST_HELPERS)
        self._idle: list[subprocess.Popen[bytes]] = []
        weakref.finalize(self, _stop_all, self._idle)

    def check(self, grammar: Grammar) -> None:
        """Raise a ValueError unless compiling ends in time, whether in success or in an error."""
        with self._slots:
            helper = self._take()
            try:
                ended = _ask(helper, grammar)
            except BaseException:
                _stop_all([helper])
                raise
            if ended and not self._idle:
                self._idle.append(helper)
                return
            _stop_all([helper])
        if helper.returncode == -signal.SIGPROF:
            raise ValueError(
                f"it did not compile in {self._seconds} s. Make it simpler, or raise "
                "--max-grammar-compile-seconds"
            )
        if not ended:
            raise ValueError("it is too complex to compile. Shorten its chains of references")

    def close(self) -> None:
        _stop_all(self._idle)

    def _take(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            if (helper := self._idle.pop()).poll() is None:
                return helper
            _stop_all([helper])
        helper = start_child(__name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not _ask(helper, self._setup):
            _stop_all([helper])
            raise RuntimeError("The helper process that tries grammars failed to start.")
        return helper


def _ask(helper: subprocess.Popen[bytes], message: object) -> bool:
    """Whether the helper lived to answer."""
    assert helper.stdin and helper.stdout
    with suppress(BrokenPipeError):
        pickle.dump(message, helper.stdin)
        helper.stdin.flush()
    return bool(helper.stdout.read(1))


def _stop_all(helpers: list[subprocess.Popen[bytes]]) -> None:
    while helpers:
        with suppress(BrokenPipeError), helpers.pop() as helper:
            helper.kill()


def _serve() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # A backend may print.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    backend_class, vocabulary, seconds = pickle.load(sys.stdin.buffer)
    backend = backend_class(vocabulary)
    os.write(answers, b".")

    def attempt(grammar: Grammar) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that load changes nothing.
        with suppress(BaseException):  # The parent meets the same error, and reports it.
            backend.compile(grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(answers, b".")

    threading.stack_size(STACK_BYTES)
    with suppress(EOFError):  # This thread only reads, so the parent's end is seen at once.
        while True:
            threading.Thread(target=attempt, args=[pickle.load(sys.stdin.buffer)]).start()
    os._exit(0)


if __name__ == "__main__":
    _serve()
