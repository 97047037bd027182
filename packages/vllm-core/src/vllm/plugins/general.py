"""Upstream's entry-point groups. Its general plugins are run; the other kinds need a port."""

import logging
import os
import runpy
from functools import cache
from importlib import metadata

from vllm.exceptions import PluginError
from vllm.plugins.registry import entry_points

logger = logging.getLogger(__name__)

GENERAL_GROUP = "vllm.general_plugins"
UNSUPPORTED_GROUPS = (
    "vllm.platform_plugins",
    "vllm.io_processor_plugins",
    "vllm.stat_logger_plugins",
    "vllm.logits_processors",
    "vllm.endpoint_plugins",
)


def allow_list() -> set[str] | None:
    """The names in VLLM_PLUGINS, or None if it is unset, which allows all."""
    if (value := os.environ.get("VLLM_PLUGINS")) is None:
        return None
    return {name.strip() for name in value.split(",")} - {""}


def load_general_plugins() -> None:
    """Run each allowed plugin, once in a process. One that was asked for by name must work."""
    named = allow_list()
    for group in GENERAL_GROUP, *UNSUPPORTED_GROUPS:
        for entry in entry_points().select(group=group):
            if named is not None and entry.name not in named:
                continue
            if problem := run_plugin(entry):
                message = f"The plugin {entry.name!r} ({entry.value}) can't be used: {problem}"
                if named is not None:
                    raise PluginError(f"{message}. Repair it, or take it out of VLLM_PLUGINS.")
                if group == "vllm.logits_processors":  # Without it, the tokens would be others.
                    raise PluginError(f"{message}. Uninstall it, or set VLLM_PLUGINS without it.")
                logger.warning("Going on without a plugin. %s", message)


@cache
def run_plugin(entry: metadata.EntryPoint) -> str | None:
    """Returns what went wrong, if anything did."""
    if entry.group != GENERAL_GROUP:
        return f"upstream's group {entry.group} is not supported"
    try:
        entry.load()()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def load_plugin_file(path: str) -> None:
    """Run a Python file that registers parsers in `TOOL_PARSERS` or `REASONING_PARSERS`."""
    try:
        runpy.run_path(path)
    except Exception as error:
        raise PluginError(
            f"The parser plugin {path!r} failed to load: {type(error).__name__}: {error}"
        ) from error
