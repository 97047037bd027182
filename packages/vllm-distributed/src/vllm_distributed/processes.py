"""The `mp` executor: ranks as processes of this machine, reached through pipes."""

import os
import pickle
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from vllm.api import PLATFORMS, EngineConfig, Handover, check_division, how_it_ended, start_child
from vllm_distributed.executor import Ranks, RanksExecutor
from vllm_distributed.worker import RankError


class _Process:
    """`status` becomes readable when the rank fails, with its error, or when it dies."""

    def __init__(self, rank: int, folder: Path) -> None:
        self.rank, self._crash_log = rank, folder / f"crash-{rank}"
        calls, self.calls = Pipe(duplex=False)
        self.results, results = Pipe(duplex=False)
        self.status, status = Pipe(duplex=False)
        loopback = socket.if_indextoname(1)  # So that no rank listens on a network.
        environment = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)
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

    def result(self, seconds: float | None) -> Any:
        if not self.results.poll(seconds):
            raise TimeoutError
        return self.results.recv()

    def death(self) -> RankError:
        how, stack = how_it_ended(self.child.wait()), ""
        with suppress(OSError):
            stack = self._crash_log.read_text(errors="replace")
        return RankError(f"Rank {self.rank} (process {self.child.pid}) {how}.\n{stack}".rstrip())


class Processes(Ranks):
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._folder = Path(tempfile.mkdtemp(prefix="vllm-"))  # Only this user can enter it.
        self._all: list[_Process] = []

    def start(self, config: EngineConfig) -> None:
        for rank in range(config.parallel_config.world_size):
            self._all.append(_Process(rank, self._folder))
        handover = Handover.of(config)
        for process in self._all:
            with suppress(BrokenPipeError):  # Its status will say why.
                process.calls.send(handover)

    def tell(self, ranks: Sequence[int], method: str, *args: Any) -> None:
        message = pickle.dumps((method, args, False), pickle.HIGHEST_PROTOCOL)
        for rank in ranks:
            self._all[rank].calls.send_bytes(message)

    def ask(self, rank: int, method: str) -> Callable[[float | None], Any]:
        self._all[rank].calls.send((method, (), True))
        return partial(_Process.result, self._all[rank])

    def wait_for_failure(self) -> Exception:
        statuses: list[Connection] = [process.status for process in self._all]
        wait(statuses)
        errors = []
        for process in self._all:
            if process.status.poll():
                try:
                    errors.append(process.status.recv())
                except EOFError:  # The others' errors follow from this.
                    return process.death()
        return errors[0]

    def kill(self) -> None:
        if os.getpid() != self._owner:  # A fork of the engine's process is exiting.
            return
        for process in self._all:
            process.child.kill()
        for process in self._all:
            process.child.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        for process in self._all:
            for end in process.calls, process.results, process.status:
                end.close()


class MultiprocessExecutor(RanksExecutor):
    make_ranks = Processes

    @classmethod
    def check_parallel(cls, config: EngineConfig) -> None:
        check_division(config, PLATFORMS.load(config.device_config.platform).device_count())
