"""The built-in routes. A plugin adds others with the `vllm_routes` hook."""

import os
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError

from vllm.api import VERSION, CheckpointError, NotEnoughMemoryError, checks, resolve_chat_template
from vllm_serve.adapters import LoadAdapterRequest, UnloadAdapterRequest
from vllm_serve.dialects.fields import Object
from vllm_serve.dialects.openai.pooling import BODIES
from vllm_serve.dialects.openai.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from vllm_serve.errors import APIError, schema_error
from vllm_serve.http.responses import Answer, JsonResponse
from vllm_serve.metrics.prometheus import Prometheus
from vllm_serve.options import ServerOptions
from vllm_serve.service import Service


def generation_routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter()

    def answer(body: CompletionRequest | ChatCompletionRequest, request: Request) -> Response:
        return Answer(service, partial(service.prepare, body, request.headers.get("x-request-id")))

    @router.post("/v1/completions")
    async def create_completion(body: CompletionRequest, request: Request) -> Response:
        return answer(body, request)

    @router.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatCompletionRequest, request: Request) -> Response:
        return answer(body, request)

    @router.post("/invocations")
    async def invoke(body: Object, request: Request) -> Response:
        """SageMaker's one route. The model and the body's fields decide what is asked."""
        kind: Any = ChatCompletionRequest if "messages" in body else CompletionRequest
        if pooling := service.engine.model_config.pooling:
            usual = "/classify" if pooling.task == "classify" else "/v1/embeddings"
            kind = BODIES["/rerank" if "query" in body else "/score" if "text_1" in body else usual]
        try:
            return answer(kind.model_validate(body), request)
        except ValidationError as error:
            raise schema_error(error.errors()) from None

    @router.get("/v1/models")
    async def list_models() -> Response:
        return JsonResponse({"object": "list", "data": service.model_cards()})

    @router.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Response:
        name = model or service.model_names[0]
        service.resolve_model(name)
        return JsonResponse(next(card for card in service.model_cards() if card["id"] == name))

    return router


def pooling_routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter()

    def add(path: str, kind: Any) -> None:
        @router.post(path, name="pool")
        async def answer(body: kind, request: Request) -> Response:
            request_id = request.headers.get("x-request-id")
            return Answer(service, partial(service.prepare, body, request_id))

    for path, kind in BODIES.items():
        add(path, kind)
    return router


def tokenizer_routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        return await service.offload(body, lambda: JsonResponse(service.tokenize(body)))

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeRequest) -> Response:
        return await service.offload(body, lambda: JsonResponse(service.detokenize(body)))

    def tokenizer_info() -> Response:
        tokenizer = service.tokenizer()
        names = (f"{kind}_token" for kind in ("bos", "eos", "pad", "unk"))
        info = {name: getattr(tokenizer, name, None) for name in names} | {
            "tokenizer_class": type(tokenizer).__name__,
            "model_max_length": service.engine.model_config.max_model_len,
            "chat_template": resolve_chat_template(tokenizer, service.chat_template),
        }
        return JsonResponse(info)

    if options.enable_tokenizer_info_endpoint:
        router.get("/tokenizer_info")(tokenizer_info)
    return router


def operation_routes(service: Service, options: ServerOptions) -> APIRouter:
    router, engine = APIRouter(), service.engine

    @router.get("/health")
    @router.get("/ping")
    @router.post("/ping")
    @router.head("/health", include_in_schema=False)
    async def health() -> Response:
        return Response(status_code=503 if engine.errored else 200)

    @router.get("/health_generate")
    async def health_generate() -> Response:
        """Healthy only if the model gives a result."""
        if engine.errored:
            return Response(status_code=503)
        await service.probe()
        return Response()

    @router.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": VERSION})

    @router.get("/load")
    async def load() -> Response:
        return JsonResponse({"server_load": engine.get_num_unfinished_requests()})

    @router.get("/metrics")
    @router.get("/metrics/", include_in_schema=False)
    async def metrics(request: Request) -> Response:
        prometheus: Prometheus = request.app.state.prometheus
        prometheus.asleep = engine.refuses_for_sleep
        return Response(prometheus.render(), media_type=CONTENT_TYPE_LATEST)

    service.public_paths.add("/metrics/")
    return router


def adapter_routes(service: Service, options: ServerOptions) -> APIRouter:
    """Whoever may call these can have the server read any adapter on its disks or on the hub."""
    router = APIRouter()

    async def load_lora_adapter(body: LoadAdapterRequest) -> Response:
        await service.adapters.load(body)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload_lora_adapter(body: UnloadAdapterRequest) -> Response:
        await service.adapters.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    if checks.env_flag("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        router.post("/v1/load_lora_adapter")(load_lora_adapter)
        router.post("/v1/unload_lora_adapter")(unload_lora_adapter)
    return router


def development_routes(service: Service, options: ServerOptions) -> APIRouter:
    router, engine = APIRouter(), service.engine

    async def reset_prefix_cache(reset_running_requests: bool = False) -> Response:
        return JsonResponse({"success": await engine.reset_prefix_cache(reset_running_requests)})

    async def sleep(level: int = 1, mode: str = "wait") -> Response:
        await engine.sleep(level, mode)
        return Response()

    async def wake_up(request: Request) -> Response:
        try:
            await engine.wake_up(request.query_params.getlist("tags"))
        except (NotEnoughMemoryError, CheckpointError) as error:
            raise APIError(503, f"The engine is still asleep. {error}") from None
        return Response()

    async def is_sleeping() -> Response:
        return JsonResponse({"is_sleeping": await engine.is_sleeping()})

    async def profile(request: Request) -> Response:
        starting = request.url.path.endswith("/start_profile")
        try:
            await (engine.start_profile() if starting else engine.stop_profile())
        except RuntimeError as error:
            await engine.check_health()
            if str(error).startswith("RuntimeError: "):
                raise APIError(409, str(error).removeprefix("RuntimeError: ")) from None
            raise
        return Response()

    if checks.env_flag("VLLM_SERVER_DEV_MODE"):
        router.post("/reset_prefix_cache")(reset_prefix_cache)
        router.post("/sleep")(sleep)
        router.post("/wake_up")(wake_up)
        router.get("/is_sleeping")(is_sleeping)
    if os.environ.get("VLLM_TORCH_PROFILER_DIR"):
        router.post("/start_profile", name="start_profile")(profile)
        router.post("/stop_profile", name="stop_profile")(profile)
    return router


BUILT_IN = (
    generation_routes,
    pooling_routes,
    tokenizer_routes,
    operation_routes,
    adapter_routes,
    development_routes,
)
