"""What a request gives back."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vllm.types.lora_request import LoRARequest

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


@dataclass(slots=True)
class Logprob:
    logprob: float  # Of the model's own distribution, before penalties, bias and temperature.
    rank: int | None = None  # From 1.
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` completions."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # Only if logprobs were asked for.
    logprobs: list[dict[int, Logprob]] | None  # A dict for each token, which is its first key.
    finish_reason: str | None = None  # "stop", "length", "repetition", "abort" or "error".
    stop_reason: int | str | None = None  # The stop string or token id. None for end-of-sequence.
    lora_request: LoRARequest | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """`*_ts` are by `time.monotonic`, and 0 until they happen. `*_time` are by `time.time`."""

    arrival_time: float
    queued_ts: float = field(default_factory=time.monotonic)
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    finished_ts: float = 0.0
    num_generation_tokens: int = 0  # Of the completions that have finished.
    _epoch: float = field(default_factory=lambda: time.time() - time.monotonic(), repr=False)

    @property
    def first_scheduled_time(self) -> float | None:
        return self._wall(self.scheduled_ts)

    @property
    def first_token_time(self) -> float | None:
        return self._wall(self.first_token_ts)

    @property
    def last_token_time(self) -> float:
        return self._wall(self.last_token_ts) or self.arrival_time

    @property
    def finished_time(self) -> float | None:
        return self._wall(self.finished_ts)

    @property
    def time_in_queue(self) -> float | None:
        return self.scheduled_ts - self.queued_ts if self.scheduled_ts else None

    @property
    def first_token_latency(self) -> float:
        return (self.first_token_time or self.arrival_time) - self.arrival_time

    def _wall(self, timestamp: float) -> float | None:
        return timestamp + self._epoch if timestamp else None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # The first token has None.
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    num_cached_tokens: int | None = None
    error: Exception | None = None  # What lies behind the finish reason "error".
    lora_request: LoRARequest | None = None
    pooled: np.ndarray | None = None  # What a `PoolingRequestOutput` is made from.
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    kv_transfer_params: dict[str, Any] | None = None  # For the engine that is to decode it.


@dataclass
class PoolingOutput:
    data: Tensor  # float32, on the host.

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        import torch

        return cls(torch.from_numpy(values))


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        return cls(values.tolist())

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        return cls(values.tolist())

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        return cls(values.item())


@dataclass
class PoolingRequestOutput:
    _kind: ClassVar[Any] = PoolingOutput

    request_id: str
    outputs: Any  # One `_kind`, or None if the request was aborted or failed.
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool
    error: Exception | None = None

    @classmethod
    def of(cls, output: RequestOutput) -> Self:
        result = None if output.pooled is None else cls._kind.of(output.pooled)
        cached = output.num_cached_tokens or 0
        ids = output.prompt_token_ids
        return cls(output.request_id, result, ids, cached, output.finished, output.error)


class EmbeddingRequestOutput(PoolingRequestOutput):
    _kind = EmbeddingOutput
    outputs: EmbeddingOutput


class ClassificationRequestOutput(PoolingRequestOutput):
    _kind = ClassificationOutput
    outputs: ClassificationOutput


class ScoringRequestOutput(PoolingRequestOutput):
    _kind = ScoringOutput
    outputs: ScoringOutput
