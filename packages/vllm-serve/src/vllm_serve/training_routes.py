"""The routes by which a trainer pauses the engine and replaces its weights.

They exist only with VLLM_SERVER_DEV_MODE. Their bodies are JSON, and never hold a pickle.
"""

import dataclasses
import logging
from collections.abc import Awaitable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Response
from pydantic import BaseModel, ConfigDict

from vllm.api import EngineAsleepError, EngineDeadError, VLLMValidationError, checks
from vllm_serve.errors import APIError
from vllm_serve.http.responses import JsonResponse
from vllm_serve.service import Service

logger = logging.getLogger("vllm.serve")

# These may hold credentials, or have no JSON form.
_HIDDEN = {"hf_token", "hf_config", "model_loader_extra_config", "kv_connector_extra_config"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class RpcRequest(_Strict):
    method: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    timeout: float | None = None


class StartRequest(_Strict):
    is_checkpoint_format: bool = True


class FinishRequest(_Strict):
    weight_version: str | None = None


class AbortRequest(_Strict):
    request_ids: list[str] | None = None


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    if checks.env_flag("VLLM_SERVER_DEV_MODE"):
        _add_pausing(router, service)
        _add_weights(router, service)
        _add_information(router, service)
    return router


def _add_pausing(router: APIRouter, service: Service) -> None:
    engine = service.engine

    @router.post("/pause")
    async def pause(
        mode: str = "abort", wait_for_inflight_requests: bool = False, clear_cache: bool = True
    ) -> Response:
        await engine.pause_generation(
            mode=mode,
            wait_for_inflight_requests=wait_for_inflight_requests,
            clear_cache=clear_cache,
        )
        return JsonResponse({"status": "paused"})

    @router.post("/resume")
    async def resume() -> Response:
        await engine.resume_generation()
        return JsonResponse({"status": "resumed"})

    @router.get("/is_paused")
    async def is_paused() -> Response:
        return JsonResponse({"is_paused": await engine.is_paused()})

    @router.post("/abort_requests")
    async def abort_requests(body: AbortRequest | None = None) -> Response:
        """With no ids, all of them."""
        ids = (body and body.request_ids) or engine.unfinished_request_ids()
        count = sum(map(engine.is_unfinished, set(ids)))
        await engine.abort(ids)
        return JsonResponse({"status": "aborted", "aborted": count})

    @router.post("/reset_mm_cache")
    @router.post("/reset_encoder_cache")
    async def reset_encoder_cache() -> Response:
        await engine.reset_encoder_cache()
        return Response()


def _add_weights(router: APIRouter, service: Service) -> None:
    engine = service.engine

    @router.post("/init_weight_transfer_engine")
    async def init_transfer(body: dict[str, Any]) -> Response:
        await _explained(engine.init_weight_transfer_engine(body))
        return JsonResponse({"message": "Weight transfer initialized"})

    @router.post("/shutdown_weight_transfer_engine")
    async def shut_down_transfer() -> Response:
        await _explained(engine.shutdown_weight_transfer_engine())
        return JsonResponse({"message": "Weight transfer shut down"})

    @router.post("/start_weight_update")
    async def start_update(body: StartRequest | None = None) -> Response:
        await _explained(engine.start_weight_update(not body or body.is_checkpoint_format))
        return JsonResponse({"message": "Weight update started"})

    @router.post("/update_weights")
    async def update_weights(body: dict[str, Any]) -> Response:
        await _explained(engine.update_weights(body))
        return JsonResponse({"message": "Weights updated"})

    @router.post("/finish_weight_update")
    async def finish_update(body: FinishRequest | None = None) -> Response:
        await _explained(engine.finish_weight_update(body.weight_version if body else None))
        return JsonResponse({"message": "Weight update finished"})

    @router.post("/update_weight_version")
    async def update_version(new_version: Annotated[str, Body(embed=True)]) -> Response:
        await engine.update_weight_version(new_version)
        return JsonResponse({"success": True, "new_version": new_version})

    @router.post("/collective_rpc")
    async def collective_rpc(body: RpcRequest) -> Response:
        call = engine.collective_rpc(body.method, body.timeout, body.args, body.kwargs)
        return JsonResponse({"results": _as_json(await _explained(call))})


def _add_information(router: APIRouter, service: Service) -> None:
    engine = service.engine
    parallel = engine.vllm_config.parallel_config

    @router.get("/weight_info")
    async def weight_info() -> Response:
        return JsonResponse({"weight_version": await engine.get_weight_version()})

    @router.get("/get_world_size")
    async def get_world_size(include_dp: bool = True) -> Response:
        return JsonResponse({"world_size": parallel.devices if include_dp else parallel.world_size})

    @router.get("/server_info")
    async def server_info(config_format: Literal["text", "json"] = "text") -> Response:
        config = _as_json(engine.vllm_config)
        config["weight_transfer_config"] = parallel.weight_transfer_config
        return JsonResponse({"vllm_config": config if config_format == "json" else str(config)})


async def _explained(call: Awaitable[Any]) -> Any:
    """A trainer is told the cause. No status is one that its client would retry by itself."""
    try:
        return await call
    except (VLLMValidationError, EngineDeadError):
        raise
    except (ValueError, TypeError) as error:
        raise APIError(400, str(error)) from None
    except EngineAsleepError as error:
        raise APIError(409, str(error)) from None
    except Exception as error:
        logger.error("A trainer's call failed.", exc_info=error)
        raise APIError(424, f"{type(error).__name__}: {error}") from None


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        shown = (x.name for x in dataclasses.fields(value) if x.repr and x.name not in _HIDDEN)
        value = {name: getattr(value, name) for name in shown}
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_as_json, value))
    return value if isinstance(value, bool | int | float | str | None) else str(value)
