"""A rank's process, from its start to its end. `Processes` runs this."""

import faulthandler
import gc
import os
import pickle
import shutil
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from vllm.api import importing


def main(
    rank: int, crash_log: Path, calls: Connection, results: Connection, status: Connection
) -> None:
    inbox: SimpleQueue[bytes] = SimpleQueue()
    reader = threading.Thread(target=_follow_engine, args=[calls, inbox, crash_log.parent])
    reader.daemon = True
    reader.start()
    faulthandler.enable(log := crash_log.open("w"))
    faulthandler.register(signal.SIGTERM, log, chain=True)
    with importing():
        from vllm_distributed.meeting import meet
        from vllm_distributed.worker import failure_of, start_worker
    try:
        with importing():
            config = pickle.loads(inbox.get()).take()
        worker = start_worker(config, rank, *meet(config, rank, crash_log.parent))
        gc.freeze()  # A full collection would otherwise stall a step.
        while True:
            method, args, answer = pickle.loads(inbox.get())
            result = getattr(worker, method)(*args)
            if answer:
                results.send(result)
    except BaseException as error:
        with suppress(OSError):
            status.send(failure_of(rank, error))
        reader.join()


def _follow_engine(calls: Connection, inbox: SimpleQueue[bytes], folder: Path) -> None:
    """The engine's end, however it comes, closes the pipe and so ends this process."""
    with suppress(EOFError, OSError):
        while True:
            inbox.put(calls.recv_bytes())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    ends = list(map(int, sys.argv[3:]))
    for end in ends:
        os.set_inheritable(end, False)
    main(int(sys.argv[1]), Path(sys.argv[2]), *map(Connection, ends))
