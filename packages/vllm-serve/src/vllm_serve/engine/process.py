"""The parent's handle on one engine's process."""

import asyncio
import itertools
import os
import pickle
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any

import zmq

from vllm.api import (
    EngineConfig,
    EngineDeadError,
    EngineInfo,
    Handover,
    checks,
    how_it_ended,
    start_child,
)
from vllm_serve.engine import wire
from vllm_serve.engine.calls import PipeCalls

_STOP_SECONDS = 3  # Then the child is killed.


class EngineProcess:
    """Starts the child at once, so that it imports while the parent does. For one thread."""

    def __init__(self) -> None:
        self.error: EngineDeadError | None = None
        # Only this user can enter the folder, and it goes as soon as the child has connected.
        self._folder = tempfile.mkdtemp(prefix="vllm-", dir=os.environ.get("VLLM_RPC_BASE_PATH"))
        address = os.path.join(self._folder, "engine")
        if len(os.fsencode(address)) > zmq.IPC_PATH_MAX_LEN:
            os.rmdir(self._folder)
            checks.refuse("VLLM_RPC_BASE_PATH", self._folder, "set to a shorter folder")
        self._channel = wire.Channel(wire.FromEngine)
        self._channel.socket.bind(f"ipc://{address}")
        self._exit_fd, childs_end = os.pipe()  # Readable once the child has ended.
        own_pipe, childs_pipe = Pipe()
        self._pipe_calls = PipeCalls(own_pipe)
        self._child = start_child(
            "vllm_serve.engine.child",
            address,
            childs_end,
            childs_pipe.fileno(),
            stdin=subprocess.PIPE,
            pass_fds=[childs_end, childs_pipe.fileno()],
        )
        os.close(childs_end)
        childs_pipe.close()
        self.pid = self._child.pid
        self._release = weakref.finalize(
            self, _release, os.getpid(), self._child, self._channel, self._exit_fd, self._folder
        )
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._call_ids = itertools.count()

    def load(self, config: EngineConfig) -> None:
        """Have the child start an engine."""
        assert self._child.stdin is not None
        with suppress(BrokenPipeError):  # `wait_until_ready` will say why.
            pickle.dump(Handover.of(config), self._child.stdin)
            self._child.stdin.flush()

    def wait_until_ready(self, seconds: int | None) -> EngineInfo:
        """Blocks. Raises what kept the engine from starting."""
        poller = zmq.Poller()
        poller.register(self._channel.socket, zmq.POLLIN)
        poller.register(self._exit_fd, zmq.POLLIN)
        if not poller.poll(None if seconds is None else seconds * 1000):
            raise EngineDeadError(
                f"The engine was not ready in {seconds} s. Raise VLLM_ENGINE_READY_TIMEOUT_S."
            )
        self._channel.socket.poll(200)  # A last message may trail the child's end.
        shutil.rmtree(self._folder, ignore_errors=True)
        match self._channel.receive():
            case [wire.Ready(info)]:
                return info
            case [*_, wire.Failed(error)]:
                raise error
        raise self._exit_error()

    def listen(
        self,
        on_steps: Callable[[list[wire.StepOutputs]], None],
        on_death: Callable[[EngineDeadError], None],
    ) -> None:
        """Deliver to the running loop from now on. Steps that have piled up come together."""
        if self.error is None and (loop := asyncio.get_running_loop()) is not self._loop:
            self._stop_listening()
            self._loop, self._on_steps, self._on_death = loop, on_steps, on_death
            loop.add_reader(self._channel.socket.fileno(), self._receive)
            loop.add_reader(self._exit_fd, self._child_ended)
            loop.call_soon(self._receive)

    def add(
        self, prompts: list[wire.Sequences], adapter: wire.AdapterSource | None = None
    ) -> asyncio.Future[None]:
        """Done once the engine has accepted them all."""
        return self._ask(wire.Add(next(self._call_ids), prompts, adapter))

    def call(self, method: str, *args: Any) -> asyncio.Future[Any]:
        return self._ask(wire.MethodCall(next(self._call_ids), method, list(args)))

    async def call_each(self, method: str, *args: Any) -> list[Any]:
        """As `call`, with arguments of any type. There is a result for each replica."""
        return [await self._pipe_calls.call(self.call, method, args)]

    def abort(self, ids: list[int]) -> None:
        if ids and self.error is None:
            self._send(wire.Abort(ids))

    def check(self) -> None:
        """Raise if the engine has ended."""
        if self.error is None and self._child.poll() is not None:
            self._child_ended()
        if self.error is not None:
            raise EngineDeadError(*self.error.args) from self.error.__cause__

    def close(self, reason: str) -> None:
        self._end(EngineDeadError(reason))

    def _ask(self, message: wire.Add | wire.MethodCall) -> asyncio.Future[Any]:
        self.check()
        self._send(message)
        self._calls[message.call] = future = asyncio.get_running_loop().create_future()
        return future

    def _send(self, message: wire.ToEngine) -> None:
        self._channel.send(message)
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon(self._receive)  # A send may use up the socket's signal to read.

    def _receive(self) -> None:
        if self.error is not None:
            return
        steps, failure = [], None
        try:
            for message in self._channel.receive():
                if isinstance(message, wire.StepOutputs):
                    steps.append(message)
                elif isinstance(message, wire.Failed):
                    failure = message.error
                elif not (future := self._calls.pop(message.call)).done():
                    if message.error is None:
                        future.set_result(message.result)
                    else:
                        future.set_exception(message.error)
            if steps:
                self._on_steps(steps)
        except Exception as error:  # Outputs were lost, so requests would wait for ever.
            failure = error
        if failure is not None:
            dead = EngineDeadError("The engine has failed. Its log has the cause.")
            dead.__cause__ = failure
            self._end(dead)

    def _child_ended(self) -> None:
        if self._loop is not None:
            self._receive()
        self._end(self._exit_error())

    def _exit_error(self) -> EngineDeadError:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        return EngineDeadError(f"The engine's process {how_it_ended(self._child.returncode or 0)}.")

    def _end(self, error: EngineDeadError) -> None:
        if self.error is not None:
            return
        self.error = error
        if self._stop_listening():
            for future in self._calls.values():
                if not future.done():
                    future.set_exception(EngineDeadError(*error.args))
            self._on_death(error)
        self._release()
        self._pipe_calls.close()

    def _stop_listening(self) -> bool:
        """Whether anyone was."""
        loop, self._loop = self._loop, None
        if loop is None or loop.is_closed():
            return False
        loop.remove_reader(self._channel.socket.fileno())
        loop.remove_reader(self._exit_fd)
        return True


def _release(
    owner: int, child: subprocess.Popen[bytes], channel: wire.Channel, exit_fd: int, folder: str
) -> None:
    if os.getpid() != owner:  # A fork of the parent is exiting.
        return
    if not os.path.exists(folder):  # It has loaded, and so has things to give back.
        channel.send(wire.Stop())
        with suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
    with suppress(BrokenPipeError), child:
        child.kill()
    channel.close()
    os.close(exit_fd)
    shutil.rmtree(folder, ignore_errors=True)
