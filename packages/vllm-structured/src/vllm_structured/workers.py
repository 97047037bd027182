"""Worker processes, for work whose cost a request decides.

Native code can't be stopped at a time limit, a long chain of rules or of `$ref`s overflows its
stack, and Python code holds the lock that the engine's loop needs. In a worker, each costs only
the worker.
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

MAX_IDLE = 2
_STARTUP_SECONDS = 0.1  # Seconds: about as long as it takes to start a worker.

_Worker = subprocess.Popen[bytes]


class TimeLimitError(Exception):
    """A call used up its CPU time, or waited too long for its turn."""


class CrashError(Exception):
    """A call ended its worker in any other way."""


class WorkerPool:
    """Calls the function that `factory(*arguments)` returns. Safe on any thread, and after a fork.

    `factory` is a name, such as "package.module:name", which only the workers import. A call that
    finds all workers busy waits for one, and soon starts another, up to `max_workers`.
    """

    def __init__(
        self,
        factory: str,
        *arguments: Any,
        seconds: float,
        max_workers: int,
        max_wait: float = math.inf,
    ) -> None:
        self._setup = factory, arguments, min(seconds, 2**31 - 1)
        self._max_workers = max_workers
        self._max_wait = min(max_wait, 2**31 - 1)
        self._owner = os.getpid()
        self._changed = threading.Condition()
        self._idle: list[_Worker] = []
        self._busy = self._waiting = 0
        weakref.finalize(self, _stop_all, self._idle)

    def call(self, *arguments: Any) -> Any:
        """The function's ValueError is raised here, with only its message."""
        worker = self._acquire()
        try:
            worker = worker or self._start()
            if (answer := _ask(worker, arguments)) is None:
                timed_out = worker.wait() == -signal.SIGPROF
                raise TimeLimitError if timed_out else CrashError
        except BaseException:
            _stop_all([worker] if worker else [])
            self._release(None)
            raise
        self._release(worker)
        result, problem = answer
        if problem is not None:
            raise ValueError(problem)
        return result

    def close(self) -> None:
        _stop_all(self._idle)

    def _acquire(self) -> _Worker | None:
        if self._owner != os.getpid():  # Those are the parent's workers.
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
            worker = self._idle.pop() if self._idle else None
        if worker is not None and worker.poll() is not None:
            _stop_all([worker])
            return None
        return worker

    def _wait_for_turn(self) -> None:
        began = time.monotonic()
        while self._busy and not self._idle:
            waited = time.monotonic() - began
            if self._busy < self._max_workers and waited >= _STARTUP_SECONDS * self._busy:
                return
            if waited > self._max_wait:
                raise TimeLimitError
            self._changed.wait(_STARTUP_SECONDS)

    def _release(self, worker: _Worker | None) -> None:
        with self._changed:
            self._busy -= 1
            if worker is not None and len(self._idle) < MAX_IDLE + self._waiting:
                self._idle.append(worker)
                worker = None
            self._changed.notify()
        _stop_all([worker] if worker else [])

    def _start(self) -> _Worker:
        worker = start_child(
            __name__,
            defaults={"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if _ask(worker, self._setup) is None:
            _stop_all([worker])
            raise RuntimeError("A worker process for structured output failed to start.")
        return worker


def _ask(worker: _Worker, message: object) -> Any:
    """The answer, or None if the worker didn't live to give it."""
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
        _send(worker.stdin, message)
        return pickle.load(worker.stdout)
    return None


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _stop_all(workers: list[_Worker]) -> None:
    while workers:
        with suppress(BrokenPipeError), workers.pop() as worker:
            worker.kill()  # This spares one that isn't this process's child.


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
