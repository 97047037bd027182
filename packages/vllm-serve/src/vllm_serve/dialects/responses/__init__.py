"""OpenAI's Responses API."""

from functools import partial

from fastapi import APIRouter, Request, Response

from vllm.api import checks
from vllm_serve.dialects.blocks import NamedEvents
from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.responses.reply import ResponseReply
from vllm_serve.dialects.responses.request import ResponsesRequest
from vllm_serve.dialects.responses.store import Store
from vllm_serve.service import Service

PATH = "/v1/responses"


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    size = checks.env_int("VLLM_RESPONSES_STORE_BYTES", 2**28)
    store = Store(size if checks.env_flag("VLLM_ENABLE_RESPONSES_API_STORE") else 0)

    @router.post(PATH)
    async def create_response(body: ResponsesRequest, request: Request) -> Response:
        request_id, kind = request.headers.get("x-request-id"), partial(ResponseReply, store)
        return NamedEvents(service, partial(service.prepare, body, request_id, kind))

    @router.post(f"{PATH}/input_tokens")
    async def count_response_tokens(body: ResponsesRequest) -> Json:
        return await service.offload(body, partial(count, body))

    def count(body: ResponsesRequest) -> Json:
        conversation, _ = body.read(service, store.history(body.previous_response_id))
        tokens = service.chat_tokens(conversation, body.cache_salt)
        return {"object": "response.input_tokens", "input_tokens": len(tokens)}

    @router.get(PATH + "/{response_id}")
    def retrieve_response(response_id: str) -> Response:
        return Response(store.response(response_id), media_type="application/json")

    @router.delete(PATH + "/{response_id}")
    def delete_response(response_id: str) -> Json:
        store.delete(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    return router
