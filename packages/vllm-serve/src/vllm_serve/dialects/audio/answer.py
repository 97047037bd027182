"""Answers a request to transcribe, for as long as its client waits."""

import threading
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from uuid import uuid4

from fastapi import Response
from starlette.types import Scope, Send

from vllm.api import SamplingParams, SpeechTask, decode_audio
from vllm_serve.dialects.audio import formats
from vllm_serve.dialects.audio.request import AudioRequest
from vllm_serve.dialects.audio.transcription import Transcription
from vllm_serve.dialects.fields import Json
from vllm_serve.engine.lanes import Size
from vllm_serve.errors import APIError, as_api_error
from vllm_serve.http.responses import Answer, error_response
from vllm_serve.service import Service

_HELD_FILES = 4  # Decoded audio may take the memory of about so many files of the greatest length.


class Listener:
    """Decodes the files of one server's requests. A small file may hold hours of silence."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._held: weakref.WeakSet[Transcription] = weakref.WeakSet()
        self._lock = threading.Lock()

    async def start(self, body: AudioRequest, translate: bool) -> Transcription:
        service, preparer = self.service, self.service.engine.preparer
        service.resolve_model(body.model)
        if preparer.transcriber is None or preparer.media is None:
            raise APIError(400, "This model doesn't transcribe speech.", "model")
        task = body.task(preparer.transcriber, translate)
        SamplingParams(**body.sampling())  # To refuse it before the work of decoding.
        service.check_room(1)
        rate = preparer.media.processors["audio"].sampling_rate
        size = Size(max(len(body.file), 2**15))  # Only the larger lanes have few threads.
        return await service.engine.lanes.run(size, partial(self._decode, body, task, rate))

    def _decode(self, body: AudioRequest, task: SpeechTask, rate: int) -> Transcription:
        config = self.service.engine.vllm_config.media_config
        with self._lock:
            seconds = sum(each.duration for each in self._held)
        if seconds >= _HELD_FILES * max(config.max_audio_seconds, 3600):
            message = f"The queue is full: {seconds:.0f} s of audio are waiting. Try again shortly."
            raise APIError(503, message)
        samples = decode_audio(body.file, config, rate)
        transcription = Transcription(self.service, body, task, samples, rate)
        with self._lock:
            self._held.add(transcription)
        return transcription

    def finish(self, transcription: Transcription) -> None:
        with self._lock:
            self._held.discard(transcription)


class AudioAnswer(Answer):
    def __init__(self, listener: Listener, body: AudioRequest, translate: bool) -> None:
        super().__init__(listener.service, partial(listener.start, body, translate))
        self._listener, self._body = listener, body

    async def _work(self, scope: Scope, send: Send) -> Response | None:
        try:
            transcription = await self._prepare()
            try:
                async with aclosing(transcription.deltas()) as deltas:
                    first = await anext(deltas, "")  # An error so far still gets its status.
                    if self._body.stream:
                        await self._send_events(transcription, first, deltas, send)
                        return None
                    async for _ in deltas:
                        pass
            finally:
                self._listener.finish(transcription)
            return formats.whole(transcription, self._body.response_format)
        except Exception as error:
            return error_response(error, scope)

    async def _send_events(
        self, transcription: Transcription, first: str, rest: AsyncIterator[str], send: Send
    ) -> None:
        shared = {
            "id": f"trsc-{uuid4().hex}",
            "object": f"{'translation' if transcription.task.translate else 'transcription'}.chunk",
            "created": int(time.time()),
            "model": self._service.resolve_model(self._body.model),
        }

        async def emit(event: Json, last: bool = False) -> None:
            data = self.events([event]) + b"data: [DONE]\n\n" * last
            await send({"type": "http.response.body", "body": data, "more_body": not last})

        await self._open_stream(send)
        try:
            await emit(shared | formats.delta_event(first))
            async for delta in rest:
                await emit(shared | formats.delta_event(delta))
            closing = shared | formats.done_event(transcription)
        except Exception as error:
            closing = {"error": as_api_error(error).body()["error"]}
        await emit(closing, last=True)
