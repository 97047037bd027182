"""A trainer's calls, whose arguments and results may be any Python object.

Those need pickle, so they go through an unnamed pipe, which only the two processes have. Nothing
that arrives over HTTP is ever unpickled.
"""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import cloudpickle

if TYPE_CHECKING:
    from vllm.api import Engine

METHOD = "answer_pipe"  # The `MethodCall` that has the child read one.


class PipeCalls:
    """The parent's end."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._thread = ThreadPoolExecutor(1, "engine-calls")  # One, so that calls keep their order.

    async def call(
        self, announce: Callable[[str], asyncio.Future[Any]], method: str, args: Any
    ) -> Any:
        message = cloudpickle.dumps((method, args))
        done = announce(METHOD)
        answer = self._thread.submit(self._exchange, message)  # Even if the caller is cancelled.
        await done  # It raises if the child has ended.
        result, error = cloudpickle.loads(await asyncio.wrap_future(answer))
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """Once the child has ended."""
        self._thread.submit(self._pipe.close)
        self._thread.shutdown(wait=False)

    def _exchange(self, message: bytes) -> bytes:
        self._pipe.send_bytes(message)
        return self._pipe.recv_bytes()


def answer(engine: "Engine", pipe: Connection) -> None:
    """In the child."""
    message = pipe.recv_bytes()
    try:
        method, args = cloudpickle.loads(message)
        outcome = cloudpickle.dumps((getattr(engine, method)(*args), None))
    except Exception as error:
        try:
            copy = cloudpickle.loads(cloudpickle.dumps(error))
        except Exception:
            copy = RuntimeError(f"{type(error).__name__}: {error}")
        copy.add_note(
            f"In the engine's process:\n{''.join(traceback.format_tb(error.__traceback__))}"
        )
        outcome = cloudpickle.dumps((None, copy))
    pipe.send_bytes(outcome)
