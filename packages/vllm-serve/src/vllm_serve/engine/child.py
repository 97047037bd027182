"""The engine's process, from its start to its end. `EngineProcess` runs this.

Its standard input is a pipe from the parent, which carries the config and then stays open. The
parent's end, however it comes, closes that pipe and so ends this process.
"""

import gc
import logging
import os
import pickle
import shutil
import signal
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection

from vllm.api import Handover, exceptions, importing
from vllm_serve.engine.wire import Channel, Failed, Ready, ToEngine

logger = logging.getLogger("vllm.serve")


def main(address: str, exit_fd: int, calls_fd: int) -> int:
    os.set_inheritable(exit_fd, False)
    os.set_inheritable(calls_fd, False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    setup: Future[Handover] = Future()
    threading.Thread(target=_follow_parent, args=[setup, address], daemon=True).start()
    channel = Channel(ToEngine)
    channel.socket.connect(f"ipc://{address}")
    with ExitStack() as stack:
        stack.callback(channel.close, linger_ms=1000)
        try:
            _run(setup, channel, Connection(calls_fd), stack)
        except Exception as error:
            if type(error).__module__ != exceptions.__name__:  # Ours explain themselves.
                logger.exception("The engine failed.")
            channel.send(Failed(error))  # First, since a failed device may hang on closing.
            return 1
    return 0


def _run(setup: Future[Handover], channel: Channel, pipe: Connection, stack: ExitStack) -> None:
    with importing():  # Meanwhile, the parent resolves the config.
        from transformers import PreTrainedConfig  # noqa: F401

        from vllm.api import Engine
        from vllm_serve.engine.loop import EngineLoop

        config = setup.result().take()
    engine = stack.enter_context(closing(Engine(config)))
    loop = stack.enter_context(closing(EngineLoop(engine, channel, pipe)))
    gc.freeze()  # A full collection would otherwise stall a step.
    sys.setswitchinterval(0.0005)  # And so would a thread that is busy with a grammar.
    channel.send(Ready(engine.info))
    loop.run()


def _follow_parent(setup: Future[Handover], address: str) -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        setup.set_result(pickle.load(sys.stdin.buffer))
        os.read(0, 1)
    shutil.rmtree(os.path.dirname(address), ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    status = 1
    try:
        status = main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
        sys.stdout.flush()
    except BaseException:
        logger.exception("The engine did not close cleanly.")
    os._exit(status)  # No thread may delay the end.
