"""Hooks: what any number of plugins may contribute to. None is called per token."""

from __future__ import annotations

import logging

import pluggy

from vllm.exceptions import PluginError
from vllm.plugins.registry import Registry

logger = logging.getLogger(__name__)

hookspec = pluggy.HookspecMarker("vllm")
hookimpl = pluggy.HookimplMarker("vllm")

HOOK_MODULES: Registry[object] = Registry("hooks", "hook module")


def load_hooks(specs: type) -> pluggy.HookRelay:
    """The hooks of `specs` in every installed module. A broken module is only reported."""
    manager = pluggy.PluginManager("vllm")
    manager.add_hookspecs(specs)
    for name in HOOK_MODULES.names():
        try:
            manager.register(HOOK_MODULES.load(name), name)
        except (PluginError, pluggy.PluginValidationError) as error:
            logger.warning("Going on without a plugin. %s", error)
    return manager.hook
