"""Whether time and memory grow faster than the job, on a tiny model under a memory cap.

    python benchmarks/growth.py [JOB ...]

Each job runs at one size and at ten times that. Time is CPU time, so other load matters little. The
status is 0 if neither grew over 15 times, counting from a floor that is above the noise.
"""

import argparse
import asyncio
import json
import random
import resource
import sys
import tempfile
from pathlib import Path

import aiohttp
from capped_server import Cost, capped_batch, capped_server, tiny_model
from limit_cases import ALL, CHAT, COMPLETIONS, MESSAGES, RESPONSES, request

MOST, FLOOR_CPU, FLOOR_MIB = 15, 0.1, 8
RNG = random.Random(0)


def prose(tokens):
    return "".join(RNG.choices([" the", " fox", " and", " dog", " ran", " far"], k=tokens))


def ask(server, path, body):
    status, text = server.ask(path, body)
    if status != 200 or '"error":{' in text:
        sys.exit(f"{path} answered {status}: {text[-500:]}")


def prompt(server, tokens):
    for path in ALL:
        ask(server, path, request(path, prose(tokens)))


def turns(server, count):
    for path in CHAT, RESPONSES, MESSAGES:
        roles = ["user", "assistant"] * (count // 2) + ["user"]
        messages = [{"role": role, "content": prose(4)} for role in roles]
        ask(server, path, request(path, **{"input" if path == RESPONSES else "messages": messages}))


def output(server, tokens):
    for path in ALL:
        length = {"max_output_tokens" if path == RESPONSES else "max_tokens": tokens}
        ask(server, path, request(path, **length, ignore_eos=True, stream=True, stop=["@@@"]))


def queue(server, count):
    """Each request has a connection of its own, and all are sent at once."""

    async def one(session, path):
        body = request(path, prose(32))
        async with session.post(f"http://127.0.0.1:{server.port}{path}", json=body) as reply:
            reply.raise_for_status()
            await reply.read()

    async def everything():
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=900)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            await asyncio.gather(*(one(session, ALL[i % len(ALL)]) for i in range(count)))

    asyncio.run(everything())


def served(job):
    def run(model, size):
        costs = []
        with capped_server(model) as server:
            job(server, size // 4)  # The first requests compile and allocate.
            for each in size, 10 * size:
                with server.measure(watch=False) as cost:
                    job(server, each)
                costs.append(cost)
        return costs

    return run


def batch(model, size):
    """Less what a file of one line costs. Memory is that of the larger process."""
    base, *costs = (_run_batch(model, lines) for lines in (1, size, 10 * size))
    return [Cost(max(x.cpu - base.cpu, 0), max(x.mib - base.mib, 0)) for x in costs]


def _run_batch(model, lines):
    source = Path(model, f"{lines}.jsonl")
    with source.open("w") as file:
        for number in range(lines):
            path = (COMPLETIONS, CHAT)[number % 2]
            line = {"custom_id": number, "url": path, "body": request(path, prose(32))}
            print(json.dumps(line), file=file)
    cost, statuses = capped_batch(model, source)
    if statuses != [200] * lines:
        sys.exit(f"Some of {lines} lines failed.")
    return cost


JOBS = {  # With the smaller size.
    "prompt": (served(prompt), 12_000),
    "turns": (served(turns), 1000),
    "output": (served(output), 400),
    "queue": (served(queue), 1000),
    "batch": (batch, 4000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"Default: {' '.join(JOBS)}")
    if set(names := parser.parse_args().jobs or JOBS) - set(JOBS):
        parser.error(f"the jobs are {', '.join(JOBS)}")
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(folder)
        for name in names:
            run, size = JOBS[name]
            small, large = run(model, size)
            ratios = large.cpu / max(small.cpu, FLOOR_CPU), large.mib / max(small.mib, FLOOR_MIB)
            status |= (wrong := max(ratios) > MOST)
            figures = f"{small.cpu:.2f} to {large.cpu:.2f} s CPU, "
            figures += f"{small.mib:.0f} to {large.mib:.0f} MiB"
            print(f"{name}, {size} to {10 * size}: {figures}", "TOO FAST" * wrong, flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
