"""What the front end and the engine's process send each other, as MessagePack over ZeroMQ."""

from dataclasses import replace
from typing import Any, Self

import msgspec
import zmq

from vllm.api import (
    AdapterSource,
    ConstraintSpec,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    EngineStats,
    exceptions,
)


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Sequences(_Message):
    """One prompt's sequences. What they share may be large, so it is sent once."""

    first: EngineRequest
    others: list[tuple[int, int]]  # Their ids and seeds.
    constraint: ConstraintSpec | None

    @classmethod
    def pack(cls, requests: list[EngineRequest], constraint: ConstraintSpec | None) -> Self:
        others = [(other.id, other.sampling.seed) for other in requests[1:]]
        return cls(requests[0], others, constraint)

    def unpack(self) -> list[EngineRequest]:
        first, shared = self.first, replace(self.first.sampling, prompt_logprobs=None)
        others = (replace(first, id=i, sampling=replace(shared, seed=x)) for i, x in self.others)
        return [first, *others]


class Add(_Message):
    """Queue all of these, or none. Answered by `Done`."""

    call: int
    prompts: list[Sequences]
    adapter: AdapterSource | None = None  # One to read, even with no prompts.

    @property
    def key(self) -> int:
        """The id of its first sequence, or else one that no sequence has."""
        return self.prompts[0].first.id if self.prompts else -1 - self.call


class Abort(_Message):
    ids: list[int]


class MethodCall(_Message):
    """Run one of the engine's methods between steps. Answered by `Done`."""

    call: int
    method: str
    args: list[Any]


class Stop(_Message):
    pass


class Ready(_Message):
    info: EngineInfo


class StepOutputs(_Message):
    """Also sent, with no outputs, when only the load has changed."""

    time: float  # By `time.monotonic`, which processes share.
    outputs: list[EngineOutput]
    stats: EngineStats
    replica: int = 0


class Done(_Message):
    call: int
    result: Any = None
    error: Exception | None = None


class Failed(_Message):
    """The child's last message."""

    error: Exception


ToEngine = Add | Abort | MethodCall | Stop
FromEngine = Ready | StepOutputs | Done | Failed


class Channel:
    """One end of the connection. Sending never blocks, and drops nothing while the peer lives."""

    def __init__(self, incoming: Any) -> None:
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        self.socket.hwm = 0
        self._encode = msgspec.msgpack.Encoder(enc_hook=_from_exception).encode
        self._decode = msgspec.msgpack.Decoder(incoming, dec_hook=_to_exception).decode

    def send(self, message: ToEngine | FromEngine) -> None:
        try:  # noqa: SIM105 (this runs on every step)
            self.socket.send(self._encode(message), zmq.NOBLOCK)
        except zmq.Again:
            pass  # The peer is gone, which its pipe will show.

    def receive(self) -> list[Any]:
        """Every message that has arrived."""
        messages = []
        while self.socket.getsockopt(zmq.EVENTS) & _READABLE:  # type: ignore[operator]
            messages.append(self._decode(self.socket.recv()))
        return messages

    def close(self, linger_ms: int = 0) -> None:
        self._context.destroy(linger_ms)


_READABLE = int(zmq.POLLIN)


def _from_exception(error: object) -> tuple[str, str, str | None]:
    if not isinstance(error, Exception):
        raise TypeError(f"A {type(error).__name__} can't be sent to another process.")
    return type(error).__name__, str(error), getattr(error, "parameter", None)


def _to_exception(_: type, value: Any) -> Exception:
    """Our own errors and ValueError keep their class. Others are a RuntimeError that names it."""
    name, message, parameter = value
    if name == exceptions.VLLMValidationError.__name__:
        return exceptions.VLLMValidationError(message, parameter=parameter)
    known = ValueError if name == "ValueError" else getattr(exceptions, name, None)
    return known(message) if known else RuntimeError(f"{name}: {message}")
