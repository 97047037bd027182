"""Sends streamed requests on a schedule, and times their events."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from vllm_tools.client.http import Client, ServerError


@dataclass(slots=True)
class Timing:
    sent: float
    events: list[float] = field(default_factory=list)  # When each one with tokens came.
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


async def send_all(
    client: Client,
    path: str,
    bodies: Sequence[dict[str, Any]],
    delays: Sequence[float],
    *,
    concurrency: int | None,
    progress: bool,
) -> tuple[list[Timing], float]:
    """Each request's timing, which starts when it is sent, and the seconds that all took."""
    slots = asyncio.Semaphore(concurrency or len(bodies))

    async def send(body: dict[str, Any], delay: float) -> Timing:
        await asyncio.sleep(start + delay - time.perf_counter())
        async with slots:
            timing = await _time(client, path, body)
        bar.update()
        return timing

    with tqdm(total=len(bodies), unit="request", disable=None if progress else True) as bar:
        start = time.perf_counter()
        timings = await asyncio.gather(*map(send, bodies, delays))
        return timings, time.perf_counter() - start


async def _time(client: Client, path: str, body: dict[str, Any]) -> Timing:
    timing = Timing(time.perf_counter())
    try:
        async for chunk in client.stream(path, body):
            if usage := chunk.get("usage"):
                timing.usage = usage
            if choices := chunk.get("choices"):
                delta = choices[0].get("delta")
                if not (delta and "role" in delta and not delta.get("content")):  # The opening.
                    timing.events.append(time.perf_counter())
    except ServerError as error:
        timing.error = str(error)
    if not (timing.error or (timing.events and timing.usage)):
        timing.error = "The stream had no tokens, or no usage."
    return timing
