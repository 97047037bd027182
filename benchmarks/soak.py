"""A soak: a server of its own, offered twice what it can serve by clients of every kind.

    python benchmarks/soak.py --minutes 20

The status is 0 if every request ended in an answer or a clear error, a sample of the answers equals
a quiet server's, all of the cache came back, memory was flat, and streams did not pause beside
costly neighbours. `--minutes 0` checks only the last. Other flags go to `vllm serve`.
"""

import asyncio
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch
import transformers
import uvloop
from local_server import local_server
from lora import save_adapter
from prometheus_client.parser import text_string_to_metric_families
from soak_neighbours import isolation
from soak_traffic import MODELS, Clients, Failure, job

from vllm.utils import FlexibleArgumentParser

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUEUE = 96
MIB = 2**20
# The cache is too small for a full batch, and there are fewer slots than adapters.
FLAGS = f"""
    --served-model-name base --dtype float32 --max-model-len 768 --max-num-seqs 32
    --max-num-queued-reqs {QUEUE} --block-size 16 --num-gpu-blocks-override 192
    --enable-lora --max-loras 2 --disable-log-stats
"""
# With room for all, so that a pause is never a wait for the cache.
ROOMY_FLAGS = """
    --served-model-name base --max-model-len 768 --max-num-seqs 64 --block-size 16
    --num-gpu-blocks-override 3072 --disable-log-stats
"""


class Soak:
    def __init__(self, clients, pid, sample_size):
        self.clients, self.server, self.sample_size = clients, psutil.Process(pid), sample_size
        self.numbers, self.rng = itertools.count(), random.Random(0)
        self.endings, self.problems, self.sample, self.memory = Counter(), [], [], []

    async def send(self, number):
        try:
            ending, texts = await self.clients.send(job(number))
        except Failure as failure:
            ending, texts = "failed", None
            self.problems.append(f"Request {number}: {failure}")
        self.endings[ending] += 1
        if texts is not None:  # Each answer has the same chance of being in the sample.
            place = self.rng.randrange(self.endings[ending])
            if len(self.sample) < self.sample_size:
                self.sample.append((number, texts))
            elif place < self.sample_size:
                self.sample[place] = number, texts

    async def capacity(self, seconds):
        """Requests a second, from clients that keep the batch full. Slow ones would only wait."""
        end, taken = time.monotonic() + seconds, itertools.count()

        async def client():
            while time.monotonic() < end:
                if job(number := next(self.numbers)).manner not in ("slow", "half"):
                    await self.send(number)
                next(taken)

        await asyncio.gather(*(client() for _ in range(QUEUE * 2 // 3)))
        return next(taken) / (time.monotonic() - end + seconds)

    async def overload(self, rate, seconds, adapters):
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self.watch(adapters))
            due = start = time.monotonic()
            while (due := due + self.rng.expovariate(rate)) < start + seconds:
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(self.send(next(self.numbers)))
            watching.cancel()

    async def watch(self, adapters):
        """Notes the memory each second. Now and then, loads an adapter again while it is in use."""
        for second in itertools.count(1):
            await asyncio.sleep(1)
            self.memory.append(self.total(lambda process: process.memory_info().rss) / MIB)
            await self.clients.get("/health")
            if second % 10 == 0:
                name, path = self.rng.choice(list(adapters.items()))
                body = {"lora_name": name, "lora_path": path, "load_inplace": True}
                await self.clients.post("/v1/load_lora_adapter", body)
            if second % 60 == 0:
                print(f"{self.memory[-1]:.0f} MiB, {dict(self.endings)}", file=sys.stderr)

    def total(self, measure):
        result = 0
        for process in self.server, *self.server.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                result += measure(process)
        return result

    async def metrics(self):
        families = text_string_to_metric_families(await self.clients.get("/metrics"))
        values = Counter()
        for sample in (sample for family in families for sample in family.samples):
            values[sample.name.removeprefix("vllm:")] += sample.value
        return values

    async def held(self):
        """What the server holds, once it has had a few seconds to let go."""
        for _ in range(50):
            await asyncio.sleep(0.2)
            values = await self.metrics()
            names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
            held = {name: values[name] for name in names}
            held |= json.loads(await self.clients.get("/load"))
            if not any(held.values()):
                break
        return held | {"open_files": self.total(psutil.Process.num_fds)}


async def soak(port, pid, args, adapters):
    async with Clients(port) as clients:
        run, seconds = Soak(clients, pid, args.sample), 60 * args.minutes
        await run.capacity(min(seconds / 10, 10))  # The first requests compile and allocate.
        capacity = await run.capacity(min(seconds / 5, 30))
        before, run.endings, run.sample = await run.held(), Counter(), []
        await run.overload(args.load * capacity, seconds, adapters)
        after, preemptions = await run.held(), (await run.metrics())["num_preemptions_total"]
    quarter = len(run.memory) // 4
    early, late = (statistics.median(run.memory[i * quarter :][:quarter]) for i in (1, 3))
    files = after.pop("open_files") - before["open_files"]
    for wrong, problem in (
        (any(after.values()), f"The idle server still holds {after}."),
        (files > 2, f"The idle server has {files} more files open."),  # Ours may be closing.
        (late > early + args.growth, f"Memory grew from {early:.0f} to {late:.0f} MiB."),
        (args.load > 1 and not run.endings["queue full"], "The server was never overloaded."),
    ):
        run.problems += [problem] * wrong
    return run, {
        "capacity": round(capacity, 1),
        "offered": round(run.endings.total() / seconds, 1),
        "requests": dict(run.endings),
        "preemptions": int(preemptions),
        "mib_in_second_quarter": round(early),
        "mib_in_last_quarter": round(late),
    }


async def differences(port, sample):
    """Each sampled request again, alone and unstreamed."""
    found = []
    async with Clients(port) as clients:
        for number, texts in sample:
            asked = job(number)
            body = asked.body | {"stream": False, "cache_salt": str(number)}
            _, quiet = await clients.send(replace(asked, body=body, manner="whole"))
            if quiet != texts:
                found.append(f"Request {number} got {texts}, and from a quiet server {quiet}.")
    return found


def small_model(folder):
    """A random Llama with a real tokenizer. It is quick, so that the soak has many requests."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.25}
    config = transformers.AutoConfig.from_pretrained(TOKENIZER, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return str(folder)


def main():
    parser = FlexibleArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help="One laid out like Llama. Default: a small random one.")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--load", type=float, default=2, help="As a multiple of the capacity.")
    parser.add_argument("--sample", type=int, default=300, help="Answers to compare.")
    parser.add_argument("--growth", type=float, default=16, help="MiB that still count as flat.")
    parser.add_argument("--neighbour-seconds", type=float, default=20, help="For each kind, or 0.")
    parser.add_argument(
        "--pause", type=float, default=200, help="The ms that they may add to a gap."
    )
    args, others = parser.parse_known_args()
    if (args.minutes and args.minutes < 0.25) or args.load <= 0:
        parser.error("--minutes must be 0 or at least 0.25, and --load above 0")
    if args.neighbour_seconds < 0 or not (args.minutes or args.neighbour_seconds):
        parser.error("--neighbour-seconds must be above 0, or 0 if --minutes is not")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        model = args.model or small_model(Path(name, "model"))
        config = transformers.AutoConfig.from_pretrained(model)
        adapters = {each: save_adapter(Path(name, each), config, 16) for each in MODELS[1:]}
        flags = [model, *FLAGS.split(), "--lora-modules", *map("=".join, adapters.items()), *others]
        env = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        report, problems = {}, []
        try:
            if args.neighbour_seconds:
                with local_server([model, *ROOMY_FLAGS.split(), *others], env, log) as (port, _):
                    checked = isolation(port, args.neighbour_seconds, args.pause)
                    report["streams"], problems = uvloop.run(checked)
            if args.minutes:
                with local_server(flags, env, log) as (port, pid):
                    run, figures = uvloop.run(soak(port, pid, args, adapters))
                with local_server(flags, env, log) as (port, _):
                    problems += run.problems + uvloop.run(differences(port, run.sample))
                report |= figures | {"compared": len(run.sample)}
        finally:
            log.seek(0)
            print((text := log.read())[-5000:], file=sys.stderr)
    if "Traceback" in text:
        problems.append(f"The server logged {text[text.index('Traceback') :][:3000]}")
    print(json.dumps(report | {"problems": len(problems)}, indent=2), *problems[:20], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
