"""The `mp` executor: ranks as processes of this machine, reached through pipes."""

import itertools
import os
import pickle
import shutil
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from vllm.api import (
    PLATFORMS,
    EngineConfig,
    Handover,
    PluginError,
    check_division,
    how_it_ended,
    start_child,
)
from vllm_distributed.executor import Ranks, RanksExecutor
from vllm_distributed.meeting import network_defaults, own_ranks
from vllm_distributed.worker import RankError

Call = tuple[str, tuple[Any, ...], bool]  # A method, its arguments, and whether it is answered.


class RankHandle(ABC):
    """`status` becomes readable when the rank fails, with its error, or when it dies."""

    encode: Callable[[Call], bytes]

    def __init__(self, rank: int, results: Any, status: Any) -> None:
        self.rank, self.results, self.status = rank, results, status
        self.questions, self._answers = itertools.count(), itertools.count()
        self.answered: dict[int, Any] = {}  # By a question's number, until they are taken.

    def receive(self) -> None:
        self.answered[next(self._answers)] = self.results.recv()

    @abstractmethod
    def send_bytes(self, message: bytes) -> None: ...

    @abstractmethod
    def death(self) -> RankError: ...

    @abstractmethod
    def kill(self) -> None: ...

    def close(self) -> None:
        self.results.close()
        self.status.close()


class _Process(RankHandle):
    encode = staticmethod(partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL))

    def __init__(self, rank: int, folder: Path, environment: Mapping[str, str]) -> None:
        self._crash_log = folder / f"crash-{rank}"
        calls, self.calls = Pipe(duplex=False)
        (own_results, results), (own_status, status) = Pipe(duplex=False), Pipe(duplex=False)
        super().__init__(rank, own_results, own_status)
        with calls, results, status:
            ends = [end.fileno() for end in (calls, results, status)]
            self.child = start_child(
                "vllm_distributed.rank",
                rank,
                self._crash_log,
                *ends,
                defaults=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=ends,
            )

    def send_bytes(self, message: bytes) -> None:
        self.calls.send_bytes(message)

    def death(self) -> RankError:
        how, stack = how_it_ended(self.child.wait()), ""
        with suppress(OSError):
            stack = self._crash_log.read_text(errors="replace")
        return RankError(f"Rank {self.rank} (process {self.child.pid}) {how}.\n{stack}".rstrip())

    def kill(self) -> None:
        self.child.kill()

    def close(self) -> None:
        super().close()
        self.calls.close()


class Processes(Ranks):
    def __init__(self) -> None:
        self.handles: list[RankHandle] = []
        self._owner = os.getpid()
        self._folder = Path(tempfile.mkdtemp(prefix="vllm-"))  # Only this user can enter it.
        self._own: list[_Process] = []

    def start(self, config: EngineConfig) -> None:
        environment = network_defaults(config)
        for rank in own_ranks(config):
            self._own.append(process := _Process(rank, self._folder, environment))
            self.handles.append(process)
        handover = Handover.of(config)
        for process in self._own:
            with suppress(BrokenPipeError):  # Its status will say why.
                process.calls.send(handover)

    def tell(self, ranks: Sequence[int], method: str, *args: Any) -> None:
        encode, message = None, b""
        for rank in ranks:
            if (handle := self.handles[rank]).encode is not encode:
                encode = handle.encode
                message = encode((method, args, False))
            handle.send_bytes(message)

    def ask(self, rank: int, method: str, *args: Any) -> Callable[[float | None], Any]:
        handle = self.handles[rank]
        handle.send_bytes(handle.encode((method, args, True)))
        return partial(self._answer, handle, next(handle.questions))

    def wait_for_failure(self) -> Exception:
        statuses = [handle.status for handle in self.handles]
        wait(statuses)
        errors, ready = [], wait(statuses, 0)
        for handle in self.handles:
            if handle.status in ready:
                try:
                    errors.append(handle.status.recv())
                except EOFError:  # The others' errors follow from this.
                    return handle.death()
        return errors[0]

    def kill(self) -> None:
        if os.getpid() != self._owner:  # A fork of the engine's process is exiting.
            return
        for handle in self.handles:
            handle.kill()
        for process in self._own:
            process.child.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        for handle in self.handles:
            handle.close()

    def _answer(self, handle: RankHandle, question: int, seconds: float | None) -> Any:
        """Takes in every rank's, since one that can't send its own would hold up the rest."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while question not in handle.answered:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            if not (ready := wait([each.results for each in self.handles], left)):
                raise TimeoutError
            for each in self.handles:
                if each.results in ready:
                    each.receive()
        return handle.answered.pop(question)


class MultiprocessExecutor(RanksExecutor):
    make_ranks = Processes

    @classmethod
    def check_parallel(cls, config: EngineConfig) -> None:
        machines = config.nodes_config.nnodes if config.nodes_config else 1
        devices = PLATFORMS.load(config.device_config.platform).device_count()
        check_division(config, devices * machines)

    @classmethod
    def follow(cls, config: EngineConfig) -> None:
        from vllm_distributed.machines import follow

        follow(config)

    def __init__(self, config: EngineConfig) -> None:
        if config.nodes_config is not None:
            from vllm_distributed.machines import Machines

            self.make_ranks, self.has_controls = Machines, False
        super().__init__(config)

    def on_ranks(self, method: str, *args: Any, timeout: float | None = None) -> list[Any]:
        if not self.has_controls:
            raise PluginError("With nnodes, weights can't be updated or workers called. Use Ray.")
        return super().on_ranks(method, *args, timeout=timeout)
