"""Times one rank's shard of a model on one device, and estimates the whole model from that.

    python benchmarks/shard.py benchmarks/shapes/llama-3-70b -tp 8

The rank runs as it would among the others, but its collectives send nothing. They are counted, and
priced at a fixed latency plus their bytes over a bandwidth. Those two are assumptions.
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch

from vllm import LLM, SamplingParams
from vllm.api import Group
from vllm.engine.local_executor import LocalExecutor
from vllm.parallel.division import check_division
from vllm.parallel.runner import rank_runner
from vllm.plugins.kinds import EXECUTORS, PLATFORMS

DECODE_STEPS = 64


class Silent(Group):
    """The first rank's group, and its links too. It notes the bytes that each call would send."""

    rank, capturable, description, stage, peers = 0, True, "none", None, range(1)

    def __init__(self):
        self.group, self.refusals, self.sent = self, {}, []

    def exchange(self, value):
        return [value]

    def broadcast(self, x):
        self.sent.append(x.nbytes)

    def all_reduce(self, x):
        self.sent.append(2 * x.nbytes * (self.size - 1) / self.size)
        return x

    def all_gather(self, x, widths):
        self.sent.append(x.nbytes * (self.size - 1))
        return torch.cat([x] * self.size, dim=-1)[..., : sum(widths)]


GROUP = Silent()


class ShardExecutor(LocalExecutor):
    check_parallel = staticmethod(check_division)

    def make_runner(self, config, platform):
        GROUP.size = config.parallel_config.tensor_parallel_size
        return rank_runner(config, platform, GROUP)


def start(args):
    EXECUTORS.register("shard", ShardExecutor)
    return LLM(
        args.model,
        tensor_parallel_size=args.tp,
        distributed_executor_backend="shard",
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=max(args.prompt, args.context + 4 * DECODE_STEPS),
        max_num_seqs=max(args.batches),
        max_num_batched_tokens=args.prompt,
        kv_cache_memory_bytes=args.cache_gib << 30,
    )


def prompts(llm, count, length):
    """Of this rank's tokens, as greedy picks are too. The others' embeddings would be zeros."""
    own = range(llm.model_config.vocab_size // GROUP.size - 8)
    return [random.choices(own, k=length) for _ in range(count)]


def time_prompt(llm, length):
    """Seconds, and what was sent. The step is too large to be replayed, so every call is seen."""
    times = []
    for prompt in prompts(llm, 4, length):
        GROUP.sent, started = [], time.perf_counter()
        llm.generate([prompt], SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        times.append(time.perf_counter() - started)
    return sorted(times[1:])[1], GROUP.sent


def time_decode(llm, batch, context):
    engine = llm.llm_engine
    params = SamplingParams(temperature=0, max_tokens=4 * DECODE_STEPS, ignore_eos=True)
    ids = [
        engine.add_request(str(i), x, params) for i, x in enumerate(prompts(llm, batch, context))
    ]
    while len(engine.step()) < batch:
        pass
    for _ in range(4):
        engine.step()
    started = time.perf_counter()
    counts = [len(engine.step()) for _ in range(DECODE_STEPS)]
    seconds = (time.perf_counter() - started) / DECODE_STEPS
    assert set(counts) == {batch}, "The cache is too small."
    engine.abort_request(ids)
    return seconds


def measure(llm, args):
    seconds, (latest, *reductions, logits) = time_prompt(llm, args.prompt)
    # The last layer's last two act only on the token that is sampled.
    token = max(reductions) / args.prompt
    cases = {f"One prompt of {args.prompt}": (args.prompt, seconds, [latest, *reductions, logits])}
    for batch in args.batches:
        sent = [latest, *[batch * token] * len(reductions), batch * logits]
        cases[f"Decoding {batch}"] = batch, time_decode(llm, batch, args.context), sent
    platform = PLATFORMS.load(llm.llm_engine.vllm_config.device_config.platform)
    print(*platform.describe().values(), f"{len(reductions)} all-reduces a step", sep=", ")
    print("| Step | Shard, measured | Communication, assumed | Estimate |\n|---|---|---|---|")
    rows = []
    for name, (tokens, seconds, sent) in cases.items():
        talk = len(sent) * args.latency_us / 1e6 + sum(sent) / args.gigabytes_per_second / 1e9
        rate = tokens / (seconds + talk)
        print(f"| {name} | {seconds * 1e3:.2f} ms | {talk * 1e3:.2f} ms | {rate:,.0f} tokens/s |")
        rows.append({"step": name, "shard_s": seconds, "calls": len(sent), "bytes": sum(sent)})
    if args.output_json:
        Path(args.output_json).write_text(json.dumps(rows, indent=2) + "\n")


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-tp", type=int, default=8)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--context", type=int, default=1024, help="Of each decoding sequence.")
    parser.add_argument("--prompt", type=int, default=8192)
    parser.add_argument("--cache-gib", type=int, default=8)
    parser.add_argument("--latency-us", type=float, default=15, help="Of each collective.")
    parser.add_argument("--gigabytes-per-second", type=float, default=300, help="From each rank.")
    parser.add_argument("--output-json")
    return parser.parse_args(words)


if __name__ == "__main__":
    with start(arguments := parse()) as shard:
        measure(shard, arguments)
