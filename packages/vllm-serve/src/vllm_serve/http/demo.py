"""POST /generate: the demo API of `python -m vllm.entrypoints.api_server`."""

from collections.abc import Mapping
from functools import cached_property, partial

import msgspec
from fastapi import APIRouter, Response

from vllm.api import RequestOutput
from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.openai.completions import CompletionReply
from vllm_serve.dialects.openai.protocol import CompletionRequest
from vllm_serve.dialects.reply import GenerationReply
from vllm_serve.errors import as_api_error
from vllm_serve.http.responses import Answer
from vllm_serve.options import ServerOptions
from vllm_serve.service import Service


class _Texts(CompletionReply):
    """Each chunk has all the text so far, of every choice."""

    @cached_property
    def _texts(self) -> dict[int, str]:
        return {}

    def chunks(self, updates: Mapping[int, RequestOutput]) -> list[Json]:
        for choice in self._choices(updates):
            self._texts[choice["index"]] = self._texts.get(choice["index"], "") + choice["text"]
        return [{"text": [text for _, text in sorted(self._texts.items())]}]

    def whole(self, outputs: Mapping[int, RequestOutput]) -> Json:
        return self.chunks(outputs)[0]


class _Lines(Answer):
    stream_type = b"application/x-ndjson"

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join(msgspec.json.encode(chunk) + b"\n" for chunk in chunks)

    def last_events(self, reply: GenerationReply, error: Exception | None) -> bytes:
        return b"" if error is None else self.events([as_api_error(error).body()])


def generate_route(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter()

    async def generate(body: CompletionRequest) -> Response:
        body.echo = True
        return _Lines(service, partial(service.prepare, body, kind=_Texts))

    if options.enable_generate_route:
        router.post("/generate")(generate)
    return router
