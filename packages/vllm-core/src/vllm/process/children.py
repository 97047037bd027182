"""Starting one of this package's modules as a process, and saying how it ended."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any


def start_child(
    module: str, *arguments: object, defaults: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """It imports from where this process does. `defaults` are variables, unless they are set."""
    path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env={**(defaults or {}), **os.environ, **path},
        start_new_session=True,  # Ctrl-C is for the parent.
        **options,
    )


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
