"""The hooks by which plugins add to the server."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm.api import hookspec

if TYPE_CHECKING:
    from fastapi import APIRouter

    from vllm_serve.engine.async_llm import AsyncLLM
    from vllm_serve.metrics.stats import StatsSink
    from vllm_serve.service import Service


class ServerHooks:
    @hookspec
    def vllm_routes(self, service: Service) -> Iterable[APIRouter]:
        """Offer HTTP routes. Import FastAPI here, since offline use loads this module too."""
        return ()

    @hookspec
    def vllm_stats_sinks(self, engine: AsyncLLM) -> Iterable[StatsSink]:
        """Offer objects that are told, about once a step, what the engine has done."""
        return ()
