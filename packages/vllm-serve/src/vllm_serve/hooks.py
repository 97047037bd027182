from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.api import hookimpl

if TYPE_CHECKING:
    from fastapi import APIRouter

    from vllm_serve.service import Service


@hookimpl
def vllm_routes(service: Service) -> list[APIRouter]:
    from vllm_serve import page, training_routes
    from vllm_serve.dialects import audio, messages, responses

    plugins = responses, messages, audio, page, training_routes
    return [plugin.routes(service) for plugin in plugins]
