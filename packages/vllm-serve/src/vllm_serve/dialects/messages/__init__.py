"""Anthropic's Messages API."""

from functools import partial

from fastapi import APIRouter, Request, Response

from vllm_serve.dialects.blocks import NamedEvents
from vllm_serve.dialects.messages.reply import MessageReply, error_body
from vllm_serve.dialects.messages.request import CountRequest, MessagesRequest
from vllm_serve.service import Service

PATH = "/v1/messages"


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post(PATH)
    async def create_message(body: MessagesRequest, request: Request) -> Response:
        request_id = request.headers.get("x-request-id")
        return NamedEvents(service, partial(service.prepare, body, request_id, MessageReply))

    @router.post(f"{PATH}/count_tokens")
    async def count_message_tokens(body: CountRequest) -> dict[str, int]:
        return {"input_tokens": await service.offload(body, partial(count, body))}

    def count(body: CountRequest) -> int:
        return len(service.chat_tokens(body.conversation(), body.cache_salt))

    service.error_bodies |= dict.fromkeys([PATH, f"{PATH}/count_tokens"], error_body)
    return router
