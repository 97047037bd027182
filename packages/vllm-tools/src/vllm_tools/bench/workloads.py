"""What a benchmark runs: requests, as (prompt token ids, output length)."""

import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from vllm.api import VLLMValidationError

Requests = list[tuple[list[int], int]]

TEMPERATURE = 0.6  # Of the reference workloads.

# name: (requests, prompt length range, output length range)
WORKLOADS = {
    "single": (1, (128, 128), (256, 256)),
    "batch": (32, (1024, 1024), (256, 256)),
    "long": (4, (30_000, 30_000), (256, 256)),
    "mixed": (256, (100, 1024), (100, 1024)),
    "arrivals": (80, (100, 1024), (100, 1024)),  # With half of each output.
    "prefill": (32, (4096, 4096), (1, 1)),
    "cpu-single": (1, (32, 32), (128, 128)),
    "cpu-batch": (16, (128, 128), (128, 128)),
    "cpu-prefill": (1, (512, 512), (1, 1)),
}
REQUEST_RATES = {"arrivals": 10.0}  # A second. The others' requests all come at once.


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[int], Requests]  # From a seed.
    temperature: float = 1.0
    request_rate: float | None = None  # If they arrive over time, and are streamed.


def reference(name: str, vocab_size: int = 10_000) -> Workload:
    def build(seed: int) -> Requests:
        requests = synthetic(*WORKLOADS[name], vocab_size, seed)
        return [(prompt, length // 2) for prompt, length in requests] if rate else requests

    rate = REQUEST_RATES.get(name)
    return Workload(name, build, TEMPERATURE, rate)


def arrivals(count: int, rate: float, burstiness: float) -> list[float]:
    """Seconds from the start. Gaps follow a gamma distribution whose shape is `burstiness`."""
    if math.inf in (rate, burstiness):
        return [index / rate for index in range(count)]
    rng = random.Random(0)
    gaps = (rng.gammavariate(burstiness, 1 / (rate * burstiness)) for _ in range(count - 1))
    return list(accumulate(gaps, initial=0.0))


def synthetic(
    count: int,
    prompt_range: tuple[int, int],
    output_range: tuple[int, int],
    vocab_size: int,
    seed: int,
    prefix_len: int = 0,
) -> Requests:
    """Random token ids. Lengths are the same for every seed."""
    lengths, tokens = random.Random(0), random.Random(seed + 1)

    def draw(length: int) -> list[int]:
        return [tokens.randrange(10, 10_000) % vocab_size for _ in range(length)]

    prefix = draw(prefix_len)
    return [
        (prefix + draw(lengths.randint(*prompt_range)), lengths.randint(*output_range))
        for _ in range(count)
    ]


def sharegpt(path: str, tokenizer: Any, count: int, output_len: int | None) -> Requests:
    """Each conversation's first turn, with the length of its second. Extremes are left out."""
    try:
        rows = json.loads(Path(path).read_bytes())
        turns = [[turn["value"] + "" for turn in row["conversations"][:2]] for row in rows]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise VLLMValidationError(
            f"--dataset-path must be a JSON list of ShareGPT conversations, and {path!r} failed: "
            f"{type(error).__name__}: {error}"
        ) from error
    random.Random(0).shuffle(turns)
    requests: Requests = []
    for question, answer in (pair for pair in turns if len(pair) == 2):
        prompt = tokenizer.encode(question, verbose=False)
        length = output_len or len(tokenizer.encode(answer, verbose=False))
        if 4 <= len(prompt) <= 1024 and len(prompt) + length <= 2048 and (output_len or length > 3):
            requests.append((prompt, length))
            if len(requests) == count:
                return requests
    raise VLLMValidationError(
        f"{path!r} has {len(requests)} usable conversations. Lower --num-prompts from {count}."
    )
