"""What offloading the KV cache to host memory gains, and what it costs.

    python benchmarks/offload.py --model benchmarks/shapes/llama-3-8b --load-format dummy

prefix         A long prompt's first token, when it is computed and when it comes from the host.
conversations  Turns of conversations that grow to three times the device's cache.
workload       A reference workload, which shares no prefix and so gains nothing.

For the first two, the device's cache holds just the long prompt. Each comparison is on one engine,
whose scheduler is cut off from its connector for the runs without. Other flags go to the engine.
"""

import json
import random
import statistics
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from vllm import LLM, EngineArgs, SamplingParams
from vllm.runner.connector import Connecting
from vllm.utils import FlexibleArgumentParser
from vllm_tools.bench import workloads

QUESTION = 32  # Tokens after the long prefix.
RANDOM = random.Random(0)


def tokens(llm, count):
    return RANDOM.choices(range(10, min(llm.model_config.vocab_size, 10_000)), k=count)


def settle(llm):
    while llm.llm_engine._engine.has_work():
        llm.llm_engine.step()


@contextmanager
def started(engine_args):
    began = time.perf_counter()
    with LLM(**vars(engine_args)) as llm:
        ready = time.perf_counter()
        llm.llm_engine._engine._executor._runner.feature(Connecting).connector.host.segments()
        pinned = time.perf_counter() - ready
        print(f"Started in {ready - began:.1f} s. Host memory was all pinned {pinned:.1f} s later.")
        yield llm


@contextmanager
def without_offload(llm):
    settle(llm)
    scheduler = llm.llm_engine._engine._scheduler
    transfers, scheduler.transfers = scheduler.transfers, None
    yield
    scheduler.transfers = transfers


def timed(llm, prompts, params):
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - began, outputs


def prefix(llm, args):
    """Two prompts take turns, so that each evicts the other. The first two runs compute them."""
    prompts, seconds = [tokens(llm, args.prefix + QUESTION) for _ in range(2)], []
    for prompt in prompts * 3:
        settle(llm)
        before = llm.llm_engine.stats()
        seconds.append(timed(llm, [prompt], SamplingParams(max_tokens=1))[0])
    after = llm.llm_engine.stats()
    size, copying = (
        after.connector[name] - before.connector[name]
        for name in ("kv_offload_load_bytes", "kv_offload_load_time")
    )
    computed, loaded = min(seconds[:2]), statistics.median(seconds[3:])
    print(
        f"prefix: computed in {computed * 1000:,.0f} ms, and "
        f"{after.external_hits - before.external_hits:,} tokens from the host in "
        f"{loaded * 1000:,.0f} ms, at {size / copying / 1e9:.1f} GB/s: "
        f"{computed / loaded:.1f} times"
    )
    return {"computed": computed, "loaded": loaded, "seconds": seconds}


def conversations(llm, args):
    def run():
        growth = args.turns * (args.message + args.reply)
        length = 3 * llm.model_config.max_model_len // args.conversations
        histories = [tokens(llm, length - growth) for _ in range(args.conversations)]
        params, seconds = SamplingParams(max_tokens=args.reply, ignore_eos=True), []
        for _ in range(args.turns):
            prompts = [history + tokens(llm, args.message) for history in histories]
            took, outputs = timed(llm, prompts, params)
            histories = [[*x.prompt_token_ids, *x.outputs[0].token_ids] for x in outputs]
            seconds.append(took)
        return seconds

    on = run()
    with without_offload(llm):
        off = run()
    print(
        f"conversations: {args.turns} turns take {sum(on):.2f} s, and {sum(off):.2f} s without: "
        f"{sum(off) / sum(on):.1f} times. After the first, {sum(off[1:]) / sum(on[1:]):.1f} times"
    )
    return {"with": on, "without": off}


def workload(llm, args):
    reference = workloads.reference(args.workload, llm.model_config.vocab_size)

    def rate(seed, share=1):
        prompts, lengths = zip(*reference.build(seed), strict=True)
        shared = {"temperature": reference.temperature, "ignore_eos": True}
        params = [SamplingParams(max_tokens=-(-each // share), **shared) for each in lengths]
        return sum(lengths) / timed(llm, prompts, params)[0]

    rate(0, share=64)  # A warm-up.
    settle(llm)
    on = rate(1)
    with without_offload(llm):
        off = rate(2)
    print(f"{args.workload}: {on:,.0f} output tokens/s, and {off:,.0f} without: {on / off:.1%}")
    return {"with": on, "without": off}


def main():
    parts = ["prefix", "conversations", "workload"]
    parser = FlexibleArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--prefix", type=int, default=32_000)
    parser.add_argument("--conversations", type=int, default=16)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--message", type=int, default=64, help="Tokens that a turn brings.")
    parser.add_argument("--reply", type=int, default=16)
    parser.add_argument("--workload", default="mixed", choices=list(workloads.WORKLOADS))
    parser.add_argument("--output-json")
    args = EngineArgs.add_cli_args(parser).parse_args()
    usual = EngineArgs.from_cli_args(args)
    size = usual.kv_offloading_size or 16
    usual, results = replace(usual, skip_tokenizer_init=True, kv_offloading_size=size), {}
    if {"prefix", "conversations"} & set(args.parts):
        block = usual.create_engine_config().cache_config.block_size
        blocks = (args.prefix + QUESTION) // block + 1
        small = replace(
            usual,
            max_model_len=blocks * block,
            hf_overrides={"max_position_embeddings": blocks * block},
            num_gpu_blocks_override=blocks,
            max_num_seqs=args.conversations,
        )
        with started(small) as llm:
            for part in prefix, conversations:
                if part.__name__ in args.parts:
                    results[part.__name__] = part(llm, args)
    if "workload" in args.parts:
        with started(usual) as llm:
            results["workload"] = workload(llm, args)
    if args.output_json:
        Path(args.output_json).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
