"""What a process does once, before its first engine or command."""

import gc
import json
import logging
import logging.config
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path

from vllm import checks
from vllm.exceptions import VLLMValidationError
from vllm.plugins.general import load_general_plugins
from vllm.process.tracing import trace_functions

logger = logging.getLogger(__name__)


@cache
def prepare_process() -> None:
    if checks.env_flag("VLLM_CONFIGURE_LOGGING", default=True):
        _configure_logging()
    if version := upstream_version():
        logger.warning(
            "Upstream vLLM %s is installed beside vllm-core, and both provide the `vllm` module. "
            "Uninstall both and install this one again, or use a fresh environment.",
            version,
        )
    if checks.env_flag("VLLM_TRACE_FUNCTION"):
        trace_functions()
    load_general_plugins()


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector, which would walk torch's and Transformers' objects often."""
    paused = gc.isenabled()
    if paused:
        gc.disable()
    try:
        yield
    finally:
        if paused:
            gc.enable()


def upstream_version() -> str | None:
    """The version of a `vllm` distribution that holds code. Ours is only a bundle."""
    for distribution in metadata.distributions(name="vllm"):
        if not any(need.startswith("vllm-core") for need in distribution.requires or ()):
            return distribution.version
    return None


class _FallbackHandler(logging.Handler):
    """Writes to stderr, unless the application has handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            print(self.format(record), file=sys.stderr, flush=True)


def _configure_logging() -> None:
    if path := os.environ.get("VLLM_LOGGING_CONFIG_PATH"):
        try:
            config = json.loads(Path(path).read_bytes())
            logging.config.dictConfig({"disable_existing_loggers": False, **config})
        except (OSError, TypeError, ValueError) as error:
            raise VLLMValidationError(
                f"VLLM_LOGGING_CONFIG_PATH must name a JSON file for logging.config.dictConfig, "
                f"and {path!r} failed: {error}"
            ) from error
        return
    if level := os.environ.get("VLLM_LOGGING_LEVEL", "").strip().upper():
        checks.choice("VLLM_LOGGING_LEVEL", level, logging.getLevelNamesMapping())
    handler = _FallbackHandler()
    handler.setFormatter(logging.Formatter("{levelname} {asctime} {message}", "%H:%M:%S", "{"))
    plugins = {module.name for module in pkgutil.iter_modules() if module.name.startswith("vllm_")}
    for name in "vllm", *plugins:
        package = logging.getLogger(name)
        if not package.handlers:
            package.addHandler(handler)
        package.setLevel(level or package.level or logging.INFO)
