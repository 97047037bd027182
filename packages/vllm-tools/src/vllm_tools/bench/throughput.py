"""`vllm bench throughput`."""

import argparse
import math
from functools import partial

from vllm.api import LLM, checks
from vllm_tools.bench import offline, workloads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = partial(parser.add_argument, metavar="N"), offline.count
    parser.add_argument("--backend", choices=["vllm"], help=argparse.SUPPRESS)
    parser.add_argument(
        "--dataset-name",
        choices=["sharegpt", "random"],
        default="sharegpt",
        help="The source of prompts. Default: random, or sharegpt with --dataset-path.",
    )
    add("--dataset-path", "--dataset", metavar="FILE", help="A ShareGPT JSON file.")
    add("--num-prompts", type=count(1), default=1000, help="The number of prompts. Default: 1000.")
    add(
        "--input-len",
        "--random-input-len",
        type=count(1),
        default=1024,
        help="Tokens in a random prompt. Default: 1024.",
    )
    add(
        "--output-len",
        "--random-output-len",
        type=count(1),
        help="Tokens in a reply. Default: the dataset's, or 128.",
    )
    add(
        "--prefix-len",
        "--random-prefix-len",
        type=count(0),
        default=0,
        help="Tokens in a prefix that all prompts share.",
    )
    add(
        "--random-range-ratio",
        type=float,
        default=0,
        metavar="X",
        help="The fraction by which random lengths vary.",
    )
    offline.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    ratio = checks.number("--random-range-ratio", args.random_range_ratio, 0, 1)

    def around(length: int) -> tuple[int, int]:
        return max(math.floor(length * (1 - ratio)), 1), math.ceil(length * (1 + ratio))

    def dataset(llm: LLM) -> workloads.Workload:
        if args.dataset_name == "sharegpt" and args.dataset_path:
            requests = workloads.sharegpt(
                args.dataset_path, llm.get_tokenizer(), args.num_prompts, args.output_len
            )
            return workloads.Workload("sharegpt", lambda seed: requests)
        shape = args.num_prompts, around(args.input_len), around(args.output_len or 128)
        vocab_size = llm.model_config.vocab_size
        build = partial(workloads.synthetic, *shape, vocab_size, prefix_len=args.prefix_len)
        return workloads.Workload("random", build)

    offline.run(args, dataset, _summarize)


def _summarize(result: offline.Result) -> offline.Result:
    seconds, requests, written = result["seconds"], result["requests"], result["output_tokens"]
    tokens = result["prompt_tokens"] + written
    print(
        f"Throughput: {requests / seconds:.2f} requests/s, {tokens / seconds:.2f} total tokens/s, "
        f"{written / seconds:.2f} output tokens/s"
    )
    return {
        "elapsed_time": seconds,
        "num_requests": requests,
        "total_num_tokens": tokens,
        "requests_per_second": requests / seconds,
        "tokens_per_second": tokens / seconds,
    }
