"""Anthropic's Messages API."""

from functools import partial

from fastapi import APIRouter, Request, Response

from vllm.api import Service
from vllm_routes.blocks import NamedEvents
from vllm_routes.messages.reply import MessageReply, error_body
from vllm_routes.messages.request import NAMES, CountRequest, MessagesRequest
from vllm_routes.requests import count_tokens, renaming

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
        chat = body.translate()
        with renaming(NAMES):
            return count_tokens(service, chat)

    service.error_bodies |= dict.fromkeys([PATH, f"{PATH}/count_tokens"], error_body)
    return router
