"""A checked request, and what each of its sequences has produced."""

from codecs import utf_8_decode
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vllm.frontend.detokenizer import TokenBytes, logprob_dict
from vllm.frontend.repetition import RepetitionDetector
from vllm.frontend.stops import StopScanner
from vllm.outputs import CompletionOutput, Logprob, RequestMetrics
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.structured.spec import ConstraintSpec
from vllm.types.lora_request import LoRARequest
from vllm.types.messages import EngineOutput, EngineRequest, FirstOutput


@dataclass(eq=False, slots=True, weakref_slot=True, kw_only=True)
class PreparedRequest:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams  # A private copy.
    engine_requests: list[EngineRequest]  # One for each completion that the engine returns.
    constraint: ConstraintSpec | None = None  # For `GrammarCompiler`, beside the engine.
    lora_request: LoRARequest | None = None
    metrics: RequestMetrics
    text_bytes: TokenBytes | None  # None if no text is wanted.
    token_bytes: TokenBytes | None  # For logprobs, which show special tokens too.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    error: Exception | None = None
    finish_pooling: Callable[[bytes], np.ndarray] | None = None
    pooled: np.ndarray | None = None
    kv_transfer_params: dict[str, Any] | None = None
    kind: RequestOutputKind = field(init=False)
    unfinished: int = field(init=False)

    def __post_init__(self) -> None:
        self.unfinished = len(self.engine_requests)
        ranked = self.unfinished > self.params.n  # The best aren't known before the end.
        self.kind = RequestOutputKind.FINAL_ONLY if ranked else self.params.output_kind

    def start(self, first: FirstOutput, now: float) -> None:
        """Take what comes with a sequence's first token."""
        if not self.metrics.first_token_ts:
            self.metrics.scheduled_ts, self.metrics.first_token_ts = first.scheduled_time, now
            self.num_cached_tokens = first.num_cached_tokens
            self.kv_transfer_params = first.kv_transfer_params
        if first.pooled is not None and self.finish_pooling is not None:
            self.pooled = self.finish_pooling(first.pooled)
        if first.prompt_logprobs is not None:
            scores = (
                logprob_dict(position, self.token_bytes) for position in first.prompt_logprobs
            )
            self.prompt_logprobs = [None, *scores]


class Sequence:
    """One completion. With DELTA, it holds only what hasn't been reported."""

    __slots__ = (
        "_length",
        "_partial",
        "_repetition",
        "_scanner",
        "_text",
        "cumulative_logprob",
        "finish_reason",
        "id",
        "index",
        "logprobs",
        "quiet",
        "request",
        "stop_reason",
        "token_ids",
    )

    def __init__(self, request: PreparedRequest, index: int) -> None:
        params, source = request.params, request.engine_requests[index]
        self.request, self.index, self.id = request, index, source.id
        self.token_ids: list[int] = []
        scored = source.sampling.logprobs is not None
        self.cumulative_logprob = 0.0 if scored else None
        shown = params.logprobs is not None or params.logprob_token_ids
        self.logprobs: list[dict[int, Logprob]] | None = [] if shown else None
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._repetition = None
        if params.repetition_detection and params.repetition_detection.max_pattern_size:
            self._repetition = RepetitionDetector(params.repetition_detection)
        # Until the end, there is nothing to do but to collect its tokens.
        watched = params.stop or scored or self._repetition
        self.quiet = request.kind is RequestOutputKind.FINAL_ONLY and not watched
        self._text: list[str] = []
        self._partial = b""  # The start of a character.
        self._length = 0  # Tokens read as text.
        self._scanner = None
        if params.stop:
            self._scanner = StopScanner(list(params.stop), params.include_stop_str_in_output)

    def add(self, output: EngineOutput) -> None:
        tokens, reason = output.token_ids, output.finish_reason
        if self.quiet:
            self.token_ids += tokens
            if reason is not None:
                self.finish(reason)
            return
        if self._repetition is not None:
            tokens, reason = self._until_repetition(self._repetition, tokens, reason)
        kept = self._read(tokens, reason == "stop")
        if kept < len(tokens):
            tokens = tokens[:kept]
        self.token_ids += tokens
        if self.cumulative_logprob is not None:
            for position in (output.logprobs or ())[:kept]:
                self.cumulative_logprob += position.logprobs[0]
                if self.logprobs is not None:
                    self.logprobs.append(logprob_dict(position, self.request.token_bytes))
        if self._scanner is not None and self._scanner.match is not None:
            self.finish("stop")
        elif reason is not None:
            self.finish(reason)

    def finish(self, reason: str) -> None:
        request, scanner = self.request, self._scanner
        if self.quiet:
            self._read(self.token_ids, reason == "stop")
        self.finish_reason = reason
        if scanner is not None:
            self._text.append(scanner.held)
            self.stop_reason = scanner.match
        if reason == "repetition":
            self.stop_reason = "repetition_detected"
        by_token = reason == "stop" and self.stop_reason is None
        if by_token and self.token_ids[-1] in (request.params.stop_token_ids or ()):
            self.stop_reason = self.token_ids[-1]
        if request.constraint is not None and self._cuts_answer_short(request.constraint):
            self.finish_reason = "length"
        request.unfinished -= 1
        request.metrics.num_generation_tokens += self._length

    def report(self) -> CompletionOutput:
        text, tokens, logprobs = "".join(self._text), self.token_ids, self.logprobs
        if self.request.kind is RequestOutputKind.DELTA:
            self._text, self.token_ids = [], []
            self.logprobs = None if logprobs is None else []
        else:
            self._text, self.token_ids = [text], tokens.copy()
            self.logprobs = None if logprobs is None else logprobs.copy()
        return CompletionOutput(
            self.index,
            text,
            tokens,
            self.cumulative_logprob,
            logprobs,
            self.finish_reason,
            self.stop_reason,
            self.request.lora_request,
        )

    def _until_repetition(
        self, detector: RepetitionDetector, tokens: list[int], reason: str | None
    ) -> tuple[list[int], str | None]:
        """The engine's own reason to end comes first, if it is for the same token."""
        for count, token in enumerate(tokens[:-1] if reason else tokens, 1):
            if detector.feed(token) and self._length + count >= self.request.params.min_tokens:
                return tokens[:count], "repetition"
        return tokens, reason

    def _cuts_answer_short(self, constraint: ConstraintSpec) -> bool:
        """If nothing can follow a whole answer, any text that stopped one was part of it."""
        if self.stop_reason is None or not constraint.self_delimiting:
            return False
        if self.finish_reason != "stop":
            return False
        pieces = self.request.token_bytes
        return pieces is not None and self.stop_reason not in pieces.added_tokens

    def _read(self, tokens: list[int], stopped: bool) -> int:
        """Add `tokens` to the text. Returns how many of them count: a stop string ends them."""
        kept, pieces, scanner = len(tokens), self.request.text_bytes, self._scanner
        if pieces is not None:
            if stopped and self._is_silent(tokens[-1], pieces):
                tokens = tokens[:-1]
            if scanner is None:
                self._text.append(self._decode(b"".join(map(pieces.__getitem__, tokens))))
            else:
                for count, token in enumerate(tokens, 1):
                    armed = self._length + count > self.request.params.min_tokens
                    self._text.append(scanner.feed(self._decode(pieces[token]), armed))
                    if scanner.match is not None:
                        kept = count
                        break
        self._length += kept
        return kept

    def _decode(self, data: bytes) -> str:
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def _is_silent(self, stop_token: int, pieces: TokenBytes) -> bool:
        """End-of-sequence, and markers such as <|im_end|>, are no part of the text."""
        params = self.request.params
        ordinary = stop_token not in pieces.added_tokens
        shown = ordinary and stop_token in (params.stop_token_ids or ())
        return not (shown or params.include_stop_str_in_output)
