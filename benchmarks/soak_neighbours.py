"""Costly requests, a kind at a time, and the pauses that streams beside them see."""

import asyncio
import json
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import numpy as np
from soak_traffic import COMPLETIONS, PATIENCE, Failure

MIB = 2**20
AMBIGUOUS = 'root ::= s\ns ::= s s | [a-z ] | "(" s ")"'
# What the watched streams add to their requests. The last one's grammar is quick.
WATCHED = {}, {"temperature": 0}, {"structured_outputs": {"regex": "[a-z ]+"}}


@dataclass
class Neighbour:
    """Each of `clients` sends `request` again and again, `piece` bytes at a time."""

    request: bytes
    status: int = 200
    clients: int = 1
    piece: int = 2**16
    delay: float = 0  # After each piece.


def completion(tokens: int, **fields) -> dict:
    return {"model": "base", "prompt": "a", "max_tokens": tokens, "min_tokens": tokens} | fields


def http(body: dict, header: str = "") -> bytes:
    data = json.dumps(body)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{header}"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n"
    return f"{head}\r\n{data}".encode()


def neighbours() -> dict[str, Neighbour]:
    ambiguous = completion(128, n=32, structured_outputs={"grammar": AMBIGUOUS})
    words = completion(256, structured_outputs={"regex": r"^(\S+\s*){1,200}$"})
    long = completion(1, prompt="the fox ran " * (10**6 // 12), truncate_prompt_tokens=16)
    padded = completion(1, padding=["a" * 28] * (31 * MIB // 32))
    return {
        "ambiguous grammar": Neighbour(http(ambiguous)),
        "counted pattern": Neighbour(http(words), clients=4),
        "long prompts": Neighbour(http(long), clients=9),
        "huge headers": Neighbour(http(completion(1), f"X: {'a' * 32 * MIB}\r\n"), status=431),
        "slow senders": Neighbour(http(completion(1)), clients=200, piece=8, delay=0.2),
        "large bodies": Neighbour(http(padded)),
    }


async def pester(port: int, neighbour: Neighbour, statuses: Counter) -> None:
    request = memoryview(neighbour.request)

    async def write(writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):  # The server may refuse before it has read all.
            for start in range(0, len(request), neighbour.piece):
                writer.write(request[start : start + neighbour.piece])
                await writer.drain()
                await asyncio.sleep(neighbour.delay)

    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writing = asyncio.create_task(write(writer))
        try:
            line = await reader.readline()
            statuses[int(line.split()[1]) if line else "closed"] += 1
        except ConnectionError:
            statuses["closed"] += 1
        finally:
            writing.cancel()
            writer.transport.abort()
        await asyncio.sleep(0.1)


async def watch(session: aiohttp.ClientSession, fields: dict, end: float) -> list[float]:
    """The seconds before each event of one stream after another, first events included."""
    gaps, latest = [], time.monotonic()
    while latest < end:
        async with session.post(
            COMPLETIONS, json=completion(64, stream=True, **fields)
        ) as response:
            async for line in response.content:
                if line.startswith(b'data: {"error') or response.status != 200:
                    raise Failure(f"A watched stream failed: {line[:300]!r}")
                if line.startswith(b"data: {"):
                    gaps.append(time.monotonic() - latest)
                    latest += gaps[-1]
                if latest >= end:
                    break
    return gaps


async def beside(port: int, neighbour: Neighbour | None, seconds: float) -> dict:
    """The figures of the watched stream that fared worst."""
    statuses, timeout = Counter(), aiohttp.ClientTimeout(PATIENCE)
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{port}", timeout=timeout) as session,
        asyncio.TaskGroup() as tasks,
    ):
        count = neighbour.clients if neighbour else 0
        clients = [tasks.create_task(pester(port, neighbour, statuses)) for _ in range(count)]
        end = time.monotonic() + seconds
        streams = await asyncio.gather(*(watch(session, fields, end) for fields in WATCHED))
        for client in clients:
            client.cancel()
    return {
        "events_a_second": round(min(len(gaps) / sum(gaps) for gaps in streams), 1),
        "p99_gap_ms": round(1e3 * max(np.percentile(gaps, 99) for gaps in streams)),
        "longest_gap_ms": round(1e3 * max(map(max, streams))),
        "neighbours_got": dict(statuses),
    }


async def isolation(port: int, seconds: float, pause_ms: float) -> tuple[dict, list[str]]:
    """A report and its problems. `pause_ms` may be added to the longest gap, a quarter to p99."""
    kinds = neighbours()
    await beside(port, None, 1)  # The first requests compile and allocate.
    report, problems = {"alone": await beside(port, None, seconds)}, []
    for name, neighbour in kinds.items():
        report[name] = figures = await beside(port, neighbour, seconds)
        for key, allowed in ("p99_gap_ms", pause_ms / 4), ("longest_gap_ms", pause_ms):
            if figures[key] > (alone := report["alone"][key]) + allowed:
                problems.append(f"Beside {name}, {key} rose from {alone} to {figures[key]}.")
        if wrong := figures["neighbours_got"].keys() - {neighbour.status}:
            problems.append(f"Requests with {name} got {wrong}, not {neighbour.status}.")
    return report, problems
