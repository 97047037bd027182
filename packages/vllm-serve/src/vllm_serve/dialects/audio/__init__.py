"""OpenAI's API for speech to text."""

from fastapi import APIRouter, Request, Response

from vllm_serve.dialects.audio.answer import AudioAnswer, Listener
from vllm_serve.dialects.audio.request import AudioRequest, read_form
from vllm_serve.service import Service


def routes(service: Service) -> APIRouter:
    router, listener = APIRouter(), Listener(service)
    form = {"multipart/form-data": {"schema": AudioRequest.model_json_schema()}}
    described = {"requestBody": {"required": True, "content": form}}

    @router.post("/v1/audio/transcriptions", openapi_extra=described)
    async def create_transcription(request: Request) -> Response:
        return AudioAnswer(listener, await read_form(request), translate=False)

    @router.post("/v1/audio/translations", openapi_extra=described)
    async def create_translation(request: Request) -> Response:
        return AudioAnswer(listener, await read_form(request), translate=True)

    return router
