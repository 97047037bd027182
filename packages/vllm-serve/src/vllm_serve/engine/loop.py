"""The child's work: take messages, step, and send what came of it."""

import logging
import os
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import zmq

from vllm.api import (
    Engine,
    EngineAsleepError,
    EngineOutput,
    EngineStats,
    LoadedSequence,
    Profiler,
    SequenceLoader,
    VLLMValidationError,
    load_tokenizer,
)
from vllm_serve.engine import calls
from vllm_serve.engine.wire import Abort, Add, Channel, Done, MethodCall, StepOutputs, Stop

logger = logging.getLogger("vllm.serve")

_GRAMMAR_THREADS = 8

_Compiled = list[LoadedSequence]


class EngineLoop:
    def __init__(self, engine: Engine, channel: Channel, pipe: Connection) -> None:
        self._engine, self._channel = engine, channel
        self._replica = engine.config.parallel_config.replica or 0
        self._workers = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammar")
        self._loader = SequenceLoader(engine, lambda: load_tokenizer(engine.config.model_config))
        self._compiling: dict[int, Future[_Compiled]] = {}  # By `Add.key`.
        self._compiled: deque[tuple[Add, Future[_Compiled]]] = deque()
        self._alarm, self._ring = os.pipe()  # A byte for each of `_compiled`.
        self._stats: EngineStats | None = None  # As last reported.
        profiler = Profiler()
        self._methods: dict[str, Any] = {
            "start_profile": profiler.start,
            "stop_profile": profiler.save,
            "is_sleeping": lambda: engine.asleep,
            calls.METHOD: lambda: calls.answer(engine, pipe),
        }

    def run(self) -> None:
        """Until `Stop`. An exception means that the engine can't go on."""
        engine = self._engine
        while True:
            if not engine.has_work():
                watched = self._channel.socket, self._alarm, engine.failure_fd
                zmq.select([each for each in watched if each is not None], [], [])
                engine.check()
            messages = self._channel.receive()
            for message in messages:
                match message:
                    case Add():
                        self._add(message)
                    case Abort(ids):
                        self._abort(ids)
                    case MethodCall():
                        self._call(message)
                    case Stop():
                        return
            while self._compiled:
                os.read(self._alarm, 1)
                self._take_compiled(*self._compiled.popleft())
            if messages:  # The next step may be long.
                self._report([])
            if engine.has_work():
                self._report(engine.step())

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _report(self, outputs: list[EngineOutput]) -> None:
        before, self._stats = self._stats, self._engine.stats()
        if outputs or self._stats != before:
            self._channel.send(StepOutputs(time.monotonic(), outputs, self._stats, self._replica))

    def _add(self, message: Add) -> None:
        slow = any(prompt.constraint or prompt.first.adapter for prompt in message.prompts)
        if not slow and message.adapter is None:
            return self._accept(message.call, self._compile(message))

        def announce(future: Future[_Compiled]) -> None:
            self._compiled.append((message, future))
            os.write(self._ring, b".")

        future = self._workers.submit(self._compile, message)
        self._compiling[message.key] = future
        future.add_done_callback(announce)

    def _abort(self, ids: list[int]) -> None:
        self._engine.abort(ids)
        for sequence in self._compiling.keys() & ids:
            self._compiling.pop(sequence).cancel()

    def _call(self, message: MethodCall) -> None:
        try:
            method = self._methods.get(message.method) or getattr(self._engine, message.method)
            done = Done(message.call, method(*message.args))
        except Exception as error:
            done = Done(message.call, error=error)
        self._channel.send(done)

    def _compile(self, message: Add) -> _Compiled:
        if message.adapter is not None:
            self._engine.read_adapter(message.adapter)
        sequences: _Compiled = []
        for prompt in message.prompts:
            sequences += self._loader.load(prompt.unpack(), prompt.constraint)
        return sequences

    def _take_compiled(self, message: Add, future: Future[_Compiled]) -> None:
        if self._compiling.pop(message.key, None) is None:  # Aborted meanwhile.
            return self._channel.send(Done(message.call))
        try:
            sequences = future.result()
        except Exception as error:
            if not isinstance(error, VLLMValidationError):
                logger.exception("A grammar or an adapter failed to load.")
            return self._channel.send(Done(message.call, error=error))
        self._accept(message.call, sequences)

    def _accept(self, call: int, sequences: _Compiled) -> None:
        try:
            self._loader.queue(sequences)
        except (ValueError, EngineAsleepError) as error:
            return self._channel.send(Done(call, error=error))
        self._channel.send(Done(call))
