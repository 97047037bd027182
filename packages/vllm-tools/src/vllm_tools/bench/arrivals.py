"""Streams requests through an engine as they arrive, and times their tokens."""

import gc
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from vllm.api import LLMEngine, RequestOutput, SamplingParams

Percentiles = dict[str, float]


def stream(
    engine: LLMEngine,
    prompts: Sequence[list[int]],
    params: Sequence[SamplingParams],
    delays: Sequence[float],
) -> tuple[list[RequestOutput], dict[str, Percentiles]]:
    """Every output, and the latencies in milliseconds.

    A first token is timed from when its request was due, which is mostly in the middle of a step.
    """
    gc.freeze()  # As the server does. A full collection would otherwise stall a step.
    start = time.perf_counter()
    due = [start + delay for delay in delays]
    coming = deque(range(len(prompts)))
    outputs: list[RequestOutput] = []
    latest: dict[tuple[str, int], float] = {}  # When each completion last got tokens.
    first_tokens, gaps = [], []
    while coming or engine.has_unfinished_requests():
        if not engine.has_unfinished_requests():
            time.sleep(max(0, due[coming[0]] - time.perf_counter()))
        while coming and due[coming[0]] <= time.perf_counter():
            number = coming.popleft()
            engine.add_request(str(number), prompts[number], params[number])
        stepped, now = engine.step(), time.perf_counter()
        outputs += stepped
        for output in stepped:
            for completion in output.outputs:
                if (key := (output.request_id, completion.index)) in latest:
                    gaps.append(now - latest[key])
                else:
                    first_tokens.append(now - due[int(output.request_id)])
                latest[key] = now
    gc.unfreeze()
    return outputs, {"first_token_ms": _percentiles(first_tokens), "gap_ms": _percentiles(gaps)}


def _percentiles(seconds: list[float]) -> Percentiles:
    return {f"p{percent}": 1e3 * float(np.percentile(seconds, percent)) for percent in (50, 99)}
