"""The threads that compute grammar bitmasks, which slow grammars can't take from fast ones."""

import heapq
import itertools
import math
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import cast

SLOW_SECONDS = 0.005  # A mask that takes longer is a slow one.
_MIN_THREADS, _MAX_THREADS = 3, 12
_LOCKED_SECONDS = 40e-6  # About how long a task holds the interpreter's lock, or hands it on.
_IDLE_SECONDS = 2.0  # A thread with no work for this long ends.
_NICENESS = 10  # Of slow work, which then gets a tenth of a core that the model wants too.
_SLOW_FROM, _MAX_OVERRUNS, _DECAY = 1.5, 3, 0.9  # So a lone slow mask changes no task's pool.
_COST_WEIGHT = 16  # A task yields to cheaper ones that come within this many times its cost.


class Task(ABC):
    """One sequence's work, submitted again and again. Only its thread touches it while `busy`."""

    busy = False
    cancelled = False
    error: Exception | None = None
    cost = SLOW_SECONDS  # Of a mask, the last time. At first, it comes after all known to be quick.
    overruns = 0.0  # A decaying count of its slow masks.
    members: Collection["Task"] = ()  # Others whose work it does. They are busy while it is.

    @abstractmethod
    def run(self) -> int:
        """Returns the number of masks computed."""


class _Worker(threading.Thread):
    began: float | None = None  # Its task, if it has one.
    dismissed = False


class _Pool:
    def __init__(self, width: int) -> None:
        self.width = width
        self.queue: list[tuple[float, int, Task]] = []  # A heap.

    def reset(self, lock: threading.Lock) -> None:
        self.has_tasks = threading.Condition(lock)
        self.threads: set[_Worker] = set()


class MaskWorkers:
    """Tasks that have lately been slow run apart, on at most half the cores, at low priority.

    A thread whose task turns out slow leaves the fast pool, and a new one takes its place.
    All methods are for the engine's thread.

    A thread goes from task to task without the lock, by steps that are each atomic. One that woke
    with the lock would wait for the interpreter's, and the others would then queue up behind it.
    """

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._most_fast = min(cores, _MAX_THREADS)
        self._fast, self._slow = _Pool(self._most_fast), _Pool(max(1, cores // 2))
        self._numbers = itertools.count()
        self._running: dict[_Worker, Task] = {}
        self._awaited: set[Task] = set()  # Only a hint of when to look at them again.
        self._may_remain = 0  # Of those, when the wait ends.
        self._reset()

    def submit(self, tasks: Iterable[Task], urgent: bool = False) -> None:
        """`urgent` tasks all get the fast pool, as nothing else goes on until they are done."""
        self._check_fork()
        now = time.perf_counter()
        with self._lock:
            for task in tasks:
                for each in task, *task.members:
                    each.busy = True
                pool = self._fast if urgent or task.overruns < _SLOW_FROM else self._slow
                # The later of many slow tasks yield for longer, so that none blocks a quick one.
                turn = now + _COST_WEIGHT * task.cost * (1 + len(pool.queue))
                heapq.heappush(pool.queue, (turn, next(self._numbers), task))
            if costs := [task.cost for *_, task in self._fast.queue.copy()]:
                # More threads would only hand the interpreter's lock around, which is slow.
                useful = max(_MIN_THREADS, round(sum(costs) / len(costs) / _LOCKED_SECONDS))
                self._fast.width = min(self._most_fast, useful)
            self._start_threads()

    def wait(self, tasks: Collection[Task], seconds: float, first: bool = False) -> None:
        """Until all of `tasks` are done, or with `first` any one, or until `seconds` pass."""
        self._check_fork()
        deadline = time.perf_counter() + seconds
        with self._lock:
            self._may_remain = max(len(tasks) - 1, 0) if first else 0
            while self._await(tasks) > self._may_remain:
                if seconds < math.inf:
                    self._replace_stragglers()
                if (left := deadline - time.perf_counter()) <= 0:
                    break
                self._done.wait(min(left, SLOW_SECONDS))
            self._awaited = set()

    def _await(self, tasks: Collection[Task]) -> int:
        self._awaited = set(tasks)  # First, so that none finishes unnoticed.
        done = [task for task in tasks if not task.busy]
        self._awaited.difference_update(done)
        return len(tasks) - len(done)

    def _reset(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._done = threading.Condition(self._lock)
        self._fast.reset(self._lock)
        self._slow.reset(self._lock)

    def _check_fork(self) -> None:
        """A forked child has none of its parent's threads."""
        if self._process == os.getpid():
            return
        self._reset()
        while self._running:
            _, task = self._running.popitem()
            for each in [each for each in (task, *task.members) if each.busy]:
                each.busy = False
                each.error = RuntimeError("The process forked during a grammar's mask.")
        with self._lock:
            self._start_threads()

    def _start_threads(self) -> None:
        for pool in self._fast, self._slow:
            if not pool.queue:
                continue
            working = sum(thread.began is not None for thread in pool.threads)
            pool.has_tasks.notify(max(1, min(pool.width - working, len(pool.queue))))
            while len(pool.threads) < min(pool.width, working + len(pool.queue)):
                thread = _Worker(target=self._work, args=[pool], name="mask", daemon=True)
                thread.start()
                pool.threads.add(thread)

    def _replace_stragglers(self) -> None:
        threads, limit = self._fast.threads, time.perf_counter() - SLOW_SECONDS
        if stragglers := [thread for thread in threads if (thread.began or limit) < limit]:
            for thread in stragglers:
                threads.remove(thread)
                thread.dismissed = True
                _lower_priority(thread)
            self._start_threads()

    def _work(self, pool: _Pool) -> None:
        thread = cast(_Worker, threading.current_thread())
        if pool is self._slow:
            _lower_priority(thread)
        while not thread.dismissed:
            if not self._run_next(pool, thread):
                self._rest(pool, thread)

    def _run_next(self, pool: _Pool, thread: _Worker) -> bool:
        """False if there is none."""
        thread.began = time.perf_counter()
        try:
            self._running[thread] = task = heapq.heappop(pool.queue)[-1]
        except IndexError:
            return False
        if not task.cancelled:
            _run(task)
        for each in (done := (task, *task.members)):
            each.busy = False
        del self._running[thread]
        if not (awaited := self._awaited).isdisjoint(done):
            awaited.difference_update(done)
            if len(awaited) <= self._may_remain:
                with self._lock:
                    self._done.notify()
        return True

    def _rest(self, pool: _Pool, thread: _Worker) -> None:
        with self._lock:
            thread.began = None
            while not (pool.queue or thread.dismissed):
                if not pool.has_tasks.wait(_IDLE_SECONDS) and not pool.queue:
                    pool.threads.remove(thread)
                    thread.dismissed = True


def as_exception(error: BaseException) -> Exception:
    """A panic in a native library is none."""
    return error if isinstance(error, Exception) else RuntimeError(repr(error))


def _run(task: Task) -> None:
    wall, cpu = time.perf_counter(), time.thread_time()
    try:
        masks = task.run()
    except BaseException as error:
        for each in task, *task.members:
            each.error = as_exception(error)
        return
    # Wall time counts the waits for a core, and on some systems CPU time moves in 10 ms ticks.
    task.cost = min(time.perf_counter() - wall, time.thread_time() - cpu) / masks
    slow = task.cost > SLOW_SECONDS
    task.overruns = min(task.overruns + 1, _MAX_OVERRUNS) if slow else task.overruns * _DECAY


def _lower_priority(thread: threading.Thread) -> None:
    if sys.platform == "linux" and thread.native_id:  # Elsewhere, a priority is a whole process's.
        with suppress(OSError):  # The process already has a lower one.
            os.setpriority(os.PRIO_PROCESS, thread.native_id, _NICENESS)
