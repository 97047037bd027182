"""Choosing a platform or a grammar backend among those that are installed."""

import logging
from functools import cache

from vllm import checks
from vllm.exceptions import PluginError
from vllm.plugins.kinds import GRAMMAR_BACKENDS, PLATFORMS
from vllm.plugins.packages import provider

logger = logging.getLogger(__name__)

DEFAULT_BACKEND = "guidance"


def choose_platform(name: str | None = None) -> str:
    """Check that `name` can run here, or find the best platform that can."""
    if name is not None:
        if reason := PLATFORMS.load(name).unavailable():
            raise PluginError(f"The platform {name!r} can't run here: {reason}.")
        return name
    usable, reasons = [], []
    for candidate in PLATFORMS.names():
        try:
            platform = PLATFORMS.load(candidate)
        except PluginError as error:
            logger.warning("Going on without a plugin. %s", error)
            continue
        if reason := platform.unavailable():
            reasons.append(f" {candidate}: {reason}.")
        else:
            usable.append((platform.priority, candidate))
    if not usable:
        raise PluginError(
            f"No installed platform can run here.{''.join(reasons)} Install the hardware package "
            "for this machine; the README lists them."
        )
    return max(usable)[1]


def backend_name(parameter: str, value: object) -> str:
    """The backend that serves the name `value`, less any ":options"."""
    name = checks.text(parameter, value).partition(":")[0].lower()
    if name in GRAMMAR_BACKENDS or provider(GRAMMAR_BACKENDS.kind, name):
        return name
    if name in ("xgrammar", "outlines"):
        _warn_of_substitute(name)
    elif name != "auto":
        checks.choice(parameter, value, ["auto", *GRAMMAR_BACKENDS.names()])
    return DEFAULT_BACKEND


@cache
def _warn_of_substitute(name: str) -> None:
    logger.warning("No plugin provides the grammar backend %r. Using %r.", name, DEFAULT_BACKEND)
