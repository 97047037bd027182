"""Answers a file of requests in OpenAI's batch format."""

import asyncio
import json
import logging
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from pydantic import ValidationError
from tqdm import tqdm

from vllm.api import EngineArgs, EngineDeadError, VLLMValidationError, checks, prepare_process
from vllm_serve import limits
from vllm_serve.batch.files import Line, read_lines
from vllm_serve.batch.results import BatchJob, Results
from vllm_serve.batch.settings import BatchSettings
from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.openai.pooling import BODIES, PoolingBody
from vllm_serve.dialects.openai.protocol import ChatCompletionRequest, CompletionRequest
from vllm_serve.errors import APIError, as_api_error, schema_error
from vllm_serve.options import ServiceOptions
from vllm_serve.service import Service

logger = logging.getLogger("vllm.serve")

_BODIES: dict[str, type[ChatCompletionRequest | CompletionRequest | PoolingBody]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    **BODIES,
}
_LOG_SECONDS = 10  # Between lines of progress, where there is no terminal for a bar.


def run_batch(
    source: str, target: str, overwrite: bool, engine_args: EngineArgs, options: ServiceOptions
) -> None:
    prepare_process()
    given, output = Path(source).expanduser(), Path(target).expanduser()
    if not given.is_file():  # It is read twice, so a pipe won't do.
        checks.refuse("--input-file", source, "a file that exists")
    if output.exists() and (not output.is_file() or output.samefile(given)):
        checks.refuse("--output-file", target, "a regular file, and not the input")
    lines = partial(read_lines, given, engine_args.model, options.max_body_bytes)
    try:
        ids = [line.id for line in lines()]
        batch = BatchJob(
            ids=ids,
            custom_ids=lambda: _custom_ids(lines(), options),
            model=engine_args.model,
            settings=BatchSettings(engine_args, options),
        )
        with closing(Results(output, batch, overwrite)) as results:
            if results:
                logger.info("%s has %d of the %d results already.", target, len(results), len(ids))
            if len(results) < len(ids):
                service = Service.start(engine_args, options)
                left = (line for line in lines() if line.id not in results)
                with service.engine:
                    uvloop.run(_answer_all(service, left, results, len(ids)))
            if not all(id in results for id in ids):
                raise VLLMValidationError(f"{source} changed meanwhile. Run the command again.")
            results.finish()
    except OSError as error:
        raise VLLMValidationError(f"A file of the batch can't be used: {error}") from error
    logger.info("%s has %d results, of which %d are errors.", target, len(ids), results.failed)


async def _answer_all(
    service: Service, lines: Iterator[Line], results: Results, total: int
) -> None:
    """Enough lines are open to keep the engine's batch full, and no more are in memory."""
    logged = time.monotonic()

    async def work() -> None:
        nonlocal logged
        for line in lines:
            results.add(await _answer(service, line))
            bar.update()
            if bar.disable and time.monotonic() > logged + _LOG_SECONDS:
                logged = time.monotonic()
                logger.info("%d of %d requests are done.", len(results), total)

    workers = 2 * service.engine.vllm_config.scheduler_config.max_num_seqs
    with tqdm(total=total, initial=len(results), unit="request", disable=None) as bar:
        await asyncio.gather(*(work() for _ in range(workers)))


async def _answer(service: Service, line: Line) -> Json:
    custom_id, status, error = None, 200, None
    try:
        request = _parse(line.data, service.options)
        custom_id = _custom_id(request.get("custom_id"))
        body = await service.whole(await service.prepare(_body(request)))
    except EngineDeadError:
        raise  # The line stays undone, for the next run.
    except Exception as cause:
        known = as_api_error(cause)
        status, body = known.status, known.body()
        error = body["error"] | {"line": line.number}
    response = {"status_code": status, "request_id": line.id, "body": body}
    return {"id": line.id, "custom_id": custom_id, "response": response, "error": error}


def _parse(data: bytes, options: ServiceOptions) -> Any:
    limits.check_size(len(data), options)
    limits.check_json(data, options)
    try:
        request = json.loads(data.decode())
    except ValueError as error:
        raise APIError(400, f"The line is not one JSON object in UTF-8: {error}.") from None
    if not isinstance(request, dict):
        raise APIError(400, "The line must be a JSON object, with custom_id, url and body.")
    return request


def _custom_ids(lines: Iterator[Line], options: ServiceOptions) -> set[str | int]:
    found = set()
    for line in lines:
        with suppress(APIError, VLLMValidationError):
            found.add(_custom_id(_parse(line.data, options).get("custom_id")))
    return found


def _custom_id(value: Any) -> str | int:
    if isinstance(value, int):
        return checks.integer("custom_id", value)
    return checks.text("custom_id", value)


def _body(request: Any) -> ChatCompletionRequest | CompletionRequest | PoolingBody:
    checks.choice("method", str(request.get("method") or "POST").strip().upper(), ["POST"])
    url = checks.text("url", request.get("url")).strip().strip("/").lower()
    kind = _BODIES[checks.choice("url", f"/{url}", _BODIES)]
    given = checks.mapping("body", request.get("body"))
    try:
        return kind.model_validate({**given, "stream": False, "stream_options": None})
    except ValidationError as error:
        raise schema_error(error.errors()) from None
