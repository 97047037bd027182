"""From samples to text: a file's windows are requests to the engine, which run side by side."""

import asyncio
import math
import zlib
from codecs import utf_8_decode
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from vllm.api import (
    Heard,
    NumericalError,
    PreparedRequest,
    RequestOutputKind,
    SamplingParams,
    SpeechTask,
    Transcriber,
)
from vllm_serve.dialects.audio.request import AudioRequest
from vllm_serve.dialects.audio.windows import cut_at_pauses
from vllm_serve.engine.lanes import Size
from vllm_serve.errors import APIError
from vllm_serve.service import Service

_AT_ONCE = 16  # Of one file's windows.
# Whisper's paper has these. An answer that repeats itself, or is unlikely, is tried again hotter.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_COMPRESSION, _MIN_LOGPROB, _MAX_NO_SPEECH = 2.4, -1.0, 0.6
_TOKENS_A_SECOND = 30  # Well over the fastest speech. It ends a model that repeats itself.
_MIN_SECONDS = 0.1  # Less of a window than this isn't worth another request.
_UNSPACED = {"zh", "yue", "ja", "th", "lo", "my", "km", "bo"}


class TimedText(NamedTuple):
    """As a segment of OpenAI's verbose_json."""

    seek: int  # Where its request's audio starts, in hundredths of a second.
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass
class _Attempt:
    temperature: float
    token_ids: list[int] = field(default_factory=list)
    heard: Heard = field(default_factory=lambda: Heard(None, [], 0))
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    no_speech_prob: float = 0
    ran_out: bool = False  # Of tokens.
    _passed: int = 0  # Characters.

    def pass_on(self, queue: asyncio.Queue[str | None]) -> None:
        if len(self.text) > self._passed:
            queue.put_nowait(self.text[self._passed :])
            self._passed = len(self.text)

    @property
    def avg_logprob(self) -> float:
        scored = self.logprobs[self.heard.header :]
        return sum(scored) / max(len(scored), 1)

    @property
    def compression_ratio(self) -> float:
        return len(data := self.text.encode()) / len(zlib.compress(data))

    @property
    def is_silence(self) -> bool:
        return self.no_speech_prob > _MAX_NO_SPEECH and self.avg_logprob < _MIN_LOGPROB

    @property
    def is_doubtful(self) -> bool:
        return self.compression_ratio > _MAX_COMPRESSION or self.avg_logprob < _MIN_LOGPROB


class Transcription:
    """One file's. Read `deltas` to the end, and then the other fields are whole."""

    def __init__(
        self, service: Service, body: AudioRequest, task: SpeechTask, samples: np.ndarray, rate: int
    ) -> None:
        engine, transcriber = service.engine, service.engine.preparer.transcriber
        assert transcriber is not None
        self._engine, self._body, self._samples, self._rate = engine, body, samples, rate
        self._transcriber: Transcriber = transcriber
        self._adapter = service.adapters.get(body.model or "")
        self._pieces = engine.preparer.token_bytes(skip_special=True)
        self._windows = cut_at_pauses(samples, int(transcriber.window_seconds * rate), rate)
        self._turns, self._knows_language = asyncio.Semaphore(_AT_ONCE), asyncio.Event()
        if task.language:
            self._knows_language.set()
        self.task, self.duration = task, len(samples) / rate  # It gains the language detected.
        self.text, self.input_tokens, self.output_tokens = "", 0, 0
        self.segments: list[TimedText] = []
        self.ran_out = False  # Whether some window's text was cut short.

    @property
    def language_name(self) -> str:
        return self._transcriber.languages.get(self.task.language or "", "")

    async def deltas(self) -> AsyncGenerator[str]:
        """The text, in order. With `stream` it comes as it is sampled, and no window is retried."""
        queues: list[asyncio.Queue[str | None]] = [asyncio.Queue() for _ in self._windows]
        jobs = list(map(asyncio.create_task, map(self._window, self._windows, queues)))
        try:
            for job, queue in zip(jobs, queues, strict=True):
                opening = True
                while (delta := await queue.get()) is not None:
                    if delta := self._joined(delta, opening):
                        self.text, opening = self.text + delta, False
                        yield delta
                self.segments += await job
        finally:
            for job in jobs:
                if not job.cancel() and not job.cancelled():
                    job.exception()  # The first one has been raised.

    def _joined(self, delta: str, opens_window: bool) -> str:
        if not self.text:
            return delta.lstrip()
        unspaced = self.task.language in _UNSPACED and not self.task.translate
        return f" {delta.lstrip()}" if opens_window and not unspaced else delta

    async def _window(self, window: range, queue: asyncio.Queue[str | None]) -> list[TimedText]:
        try:
            if window.start:
                await self._knows_language.wait()
            async with self._turns:
                return await self._hear(window, queue)
        finally:
            self._knows_language.set()
            queue.put_nowait(None)

    async def _hear(self, window: range, queue: asyncio.Queue[str | None]) -> list[TimedText]:
        attempt, rate = await self._best(window, queue), self._rate
        if attempt.is_silence:
            return []
        resume_at = attempt.heard.resume_at
        if attempt.ran_out and resume_at is None and self._may_halve(window):
            samples = self._samples[window.start : window.stop]
            parts = cut_at_pauses(samples, len(window) * 2 // 3, rate)
            return [
                x for part in parts for x in await self._hear(window[part.start : part.stop], queue)
            ]
        attempt.pass_on(queue)
        self.ran_out |= attempt.ran_out and resume_at is None
        segments = self._segments(attempt, window.start / rate)
        if resume_at is not None and len(window) / rate - resume_at >= _MIN_SECONDS:
            segments += await self._hear(window[round(resume_at * rate) :], queue)
        return segments

    def _may_halve(self, window: range) -> bool:
        """In some scripts, a whole window of speech is more tokens than the context holds."""
        is_long = len(window) / self._rate > self._transcriber.window_seconds / 3
        return is_long and not (self._body.stream or self._body.max_completion_tokens)

    async def _best(self, window: range, queue: asyncio.Queue[str | None]) -> _Attempt:
        body, attempts = self._body, []
        retries = not (body.stream or body.temperature)
        for temperature in _TEMPERATURES if retries else [body.temperature]:
            await self._sample(window, attempt := _Attempt(temperature), queue)
            if attempt.is_silence or not attempt.is_doubtful:
                return attempt
            attempts.append(attempt)
        # People do repeat themselves. A model that is stuck doesn't stop.
        return max(attempts, key=lambda each: (not each.ran_out, each.avg_logprob))

    async def _sample(
        self, window: range, attempt: _Attempt, queue: asyncio.Queue[str | None]
    ) -> None:
        """Brings `attempt` up to date as outputs come. With `stream`, its text goes to `queue`."""
        task, seconds = self.task, len(window) / self._rate
        is_watched = self._body.stream or (len(self._windows) > 1 and not task.language)
        prepare = partial(self._prepare, window, task, attempt.temperature, is_watched)
        request = await self._engine.lanes.run(Size(2**15), prepare)
        self.input_tokens += len(request.prompt_token_ids)
        async with self._engine.submit([request]) as generation:
            async for updates in generation:
                (output,) = updates[0].outputs
                if output.finish_reason in ("error", "abort"):
                    raise _failure(request.error)
                attempt.ran_out = output.finish_reason == "length"
                no_speech = self._transcriber.no_speech_id
                if no_speech is not None and output.logprobs and not attempt.token_ids:
                    attempt.no_speech_prob = math.exp(output.logprobs[0][no_speech].logprob)
                attempt.token_ids += output.token_ids
                self.output_tokens += len(output.token_ids)
                for token, scores in zip(output.token_ids, output.logprobs or (), strict=True):
                    attempt.logprobs.append(scores[token].logprob)
                attempt.heard = heard = self._transcriber.read(attempt.token_ids, task, seconds)
                attempt.text = self._decode([x for each in heard.segments for x in each.token_ids])
                if heard.language and not self.task.language:
                    self.task = replace(self.task, language=heard.language)
                    self._knows_language.set()
                # What may turn out to be silence is held back, until that is known.
                if self._body.stream and attempt.no_speech_prob <= _MAX_NO_SPEECH:
                    attempt.pass_on(queue)

    def _prepare(
        self, window: range, task: SpeechTask, temperature: float, is_watched: bool
    ) -> PreparedRequest:
        body, transcriber, asked = self._body, self._transcriber, self._transcriber.prompt(task)
        no_speech = transcriber.no_speech_id
        params = SamplingParams(
            **body.sampling(),
            temperature=temperature,
            max_tokens=body.max_completion_tokens
            or max(int(transcriber.window_seconds * _TOKENS_A_SECOND), 64),
            logprobs=0,
            logprob_token_ids=None if no_speech is None else [no_speech],
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if is_watched else RequestOutputKind.FINAL_ONLY,
        )
        prompt: Any = {
            "prompt_token_ids": asked.token_ids,
            "multi_modal_data": {"audio": self._samples[window.start : window.stop]},
            "cache_salt": body.cache_salt,
        }
        return self._engine.preparer.prepare(
            f"audio-{uuid4().hex}",
            prompt,
            params,
            priority=body.priority,
            lora_request=self._adapter,
            model_args=asked.model_args,
        )

    def _segments(self, attempt: _Attempt, offset: float) -> list[TimedText]:
        return [
            TimedText(
                seek=round(offset * 100),
                start=round(offset + segment.start, 3),
                end=round(offset + segment.end, 3),
                text=text,
                tokens=segment.token_ids,
                temperature=attempt.temperature,
                avg_logprob=attempt.avg_logprob,
                compression_ratio=attempt.compression_ratio,
                no_speech_prob=attempt.no_speech_prob,
            )
            for segment in attempt.heard.segments
            if (text := self._decode(segment.token_ids)).strip()
        ]

    def _decode(self, token_ids: Sequence[int]) -> str:
        """Without a last character that isn't whole yet."""
        return utf_8_decode(b"".join(self._pieces[x] for x in token_ids), "replace", False)[0]


def _failure(error: Exception | None) -> Exception:
    if error is None:
        return APIError(503, "The request was aborted.")
    return APIError(500, str(error)) if isinstance(error, NumericalError) else error
