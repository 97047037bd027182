"""Hooks: what any number of plugins may contribute to. None is called per token."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING

import pluggy

from vllm.exceptions import PluginError
from vllm.plugins.registry import Registry

if TYPE_CHECKING:
    from fastapi import APIRouter

    from vllm.ops.base import Op
    from vllm.platform import Platform
    from vllm_serve.engine.async_llm import AsyncLLM
    from vllm_serve.metrics.stats import StatsSink
    from vllm_serve.service import Service

logger = logging.getLogger(__name__)

hookspec = pluggy.HookspecMarker("vllm")
hookimpl = pluggy.HookimplMarker("vllm")

HOOK_MODULES: Registry[object] = Registry("hooks", "hook module")


class Hooks:
    @hookspec
    def vllm_kernels(self, platform: Platform) -> Iterable[type[Op]]:
        """Offer subclasses of ops for `platform`. Import them here, and only if they suit it."""
        return ()

    @hookspec
    def vllm_routes(self, service: Service) -> Iterable[APIRouter]:
        """Offer HTTP routes. Import FastAPI here, since offline use loads this module too."""
        return ()

    @hookspec
    def vllm_stats_sinks(self, engine: AsyncLLM) -> Iterable[StatsSink]:
        """Offer objects that are told, about once a step, what the engine has done."""
        return ()


def load_hooks() -> pluggy.HookRelay:
    """Every installed hook module. Nobody asked for a broken one, so it is only reported."""
    manager = pluggy.PluginManager("vllm")
    manager.add_hookspecs(Hooks)
    for name in HOOK_MODULES.names():
        try:
            manager.register(HOOK_MODULES.load(name), name)
        except (PluginError, pluggy.PluginValidationError) as error:
            logger.warning("Going on without a plugin. %s", error)
    return manager.hook


def offered_kernels(platform: Platform) -> list[type[Op]]:
    return list(chain(*load_hooks().vllm_kernels(platform=platform)))
