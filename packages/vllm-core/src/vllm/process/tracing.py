"""With VLLM_TRACE_FUNCTION=1, each call and return is logged, so a file's end shows a hang."""

import logging
import os
import sys
import tempfile
import threading
import time
from types import FrameType
from typing import Any

logger = logging.getLogger(__name__)


def trace_functions() -> None:
    """Follow vLLM's own and its plugins' functions, in this thread and in every later one."""
    prefix = f"vllm-trace-{os.getpid()}-"
    file, path = tempfile.mkstemp(".log", prefix)
    logger.warning("VLLM_TRACE_FUNCTION makes everything slow. This process logs to %s", path)

    def log(frame: FrameType, event: str, _: Any) -> Any:
        if event == "call":
            if not str(frame.f_globals.get("__name__")).startswith("vllm"):
                return None
            frame.f_trace_lines = False
        elif event != "return":
            return log
        verb, code = "Call to" if event == "call" else "Return from", frame.f_code
        place = f"{code.co_qualname} in {code.co_filename}:{frame.f_lineno}"
        os.write(file, f"{clock():.6f} thread {thread_id()} {verb} {place}\n".encode())
        return log

    clock, thread_id = time.time, threading.get_native_id
    threading.settrace(log)
    sys.settrace(log)
