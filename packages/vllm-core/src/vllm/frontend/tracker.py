"""From the engine's outputs to requests' outputs."""

import logging
import time
from collections.abc import Iterable

from vllm import checks
from vllm.frontend.request import PreparedRequest, Sequence
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.types.messages import EngineOutput

logger = logging.getLogger(__name__)

_DELTA, _FINAL_ONLY = RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY


class Tracker:
    """Follows the unfinished requests.

    `process` and `abort` also return the ids of the sequences that the engine must now drop.
    """

    def __init__(self) -> None:
        self._requests: dict[str, list[Sequence]] = {}
        self._sequences: dict[int, Sequence] = {}  # The unfinished ones.

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def request_ids(self) -> list[str]:
        return list(self._requests)

    def add(self, request: PreparedRequest) -> None:
        if request.request_id in self._requests:
            checks.refuse("request_id", request.request_id, "unlike that of any unfinished request")
        sequences = [Sequence(request, index) for index in range(len(request.engine_requests))]
        self._requests[request.request_id] = sequences
        self._sequences.update((sequence.id, sequence) for sequence in sequences)

    def process(self, outputs: Iterable[EngineOutput]) -> tuple[list[RequestOutput], list[int]]:
        """Take the outputs of one step or of several. Those of dropped sequences are ignored."""
        now, find = time.monotonic(), self._sequences.get
        changed: dict[PreparedRequest, dict[int, Sequence]] = {}
        to_abort: list[int] = []
        for output in outputs:
            if (sequence := find(output.id)) is None:
                continue
            if output.first is not None:
                sequence.request.start(output.first, now)
            if sequence.quiet and output.finish_reason is None:
                sequence.token_ids += output.token_ids
                continue
            request = sequence.request
            sequence.add(output)
            request.metrics.last_token_ts = now
            if sequence.finish_reason is not None:
                del self._sequences[output.id]
                if output.finish_reason is None:
                    to_abort.append(output.id)
                elif sequence.finish_reason == "error":
                    request.error = output.error
                    _log_failure(request)
                    changed.setdefault(request, {}).update(self._end(request, "error", to_abort))
            if request.kind is not _FINAL_ONLY or not request.unfinished:
                changed.setdefault(request, {})[sequence.index] = sequence
        reports = [self._report(request, updates, now) for request, updates in changed.items()]
        return reports, to_abort

    def abort(self, request_ids: Iterable[str]) -> tuple[list[RequestOutput], list[int]]:
        """End requests, each with a last output. Unknown ids are ignored."""
        outputs: list[RequestOutput] = []
        to_abort: list[int] = []
        for request_id in request_ids:
            if sequences := self._requests.get(request_id):
                request = sequences[0].request
                ended = self._end(request, "abort", to_abort)
                outputs.append(self._report(request, ended, time.monotonic()))
        return outputs, to_abort

    def _end(
        self, request: PreparedRequest, reason: str, to_abort: list[int]
    ) -> dict[int, Sequence]:
        ended = {}
        for sequence in self._requests[request.request_id]:
            if self._sequences.pop(sequence.id, None) is not None:
                sequence.finish(reason)
                to_abort.append(sequence.id)
                ended[sequence.index] = sequence
        return ended

    def _report(
        self, request: PreparedRequest, changed: dict[int, Sequence], now: float
    ) -> RequestOutput:
        prompt_logprobs = request.prompt_logprobs
        if request.kind is _DELTA:
            sequences: Iterable[Sequence] = changed.values()
            request.prompt_logprobs = None
        else:
            sequences = self._requests[request.request_id]
        completions = [sequence.report() for sequence in sequences]
        if not request.unfinished:
            del self._requests[request.request_id]
            request.metrics.finished_ts = now
            if len(completions) > request.params.n:
                completions.sort(key=lambda completion: -(completion.cumulative_logprob or 0))
                del completions[request.params.n :]
                for index, completion in enumerate(completions):
                    completion.index = index
        return RequestOutput(
            request.request_id,
            request.prompt,
            request.prompt_token_ids,
            prompt_logprobs,
            completions,
            not request.unfinished,
            request.metrics,
            request.num_cached_tokens,
            request.error,
            request.lora_request,
            request.pooled,
            kv_transfer_params=request.kv_transfer_params,
        )


def _log_failure(request: PreparedRequest) -> None:
    """An error that comes from another process has no traceback."""
    error = request.error
    traced = error if error is not None and error.__traceback__ else None
    logger.error("Request %r failed: %s", request.request_id, error, exc_info=traced)
