"""`vllm bench latency`."""

import argparse
import statistics
from functools import partial

import numpy as np

from vllm.api import LLM
from vllm_tools.bench import offline, workloads

_PERCENTILES = (10, 25, 50, 75, 90, 99)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_argument, type=offline.count(1), metavar="N")
    add("--input-len", default=32, help="Tokens in a prompt. Default: %(default)s.")
    add("--output-len", default=128, help="Tokens in a reply. Default: %(default)s.")
    add("--batch-size", default=8, help="Requests in the batch. Default: %(default)s.")
    offline.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    def batch(llm: LLM) -> workloads.Workload:
        shape = args.batch_size, (args.input_len,) * 2, (args.output_len,) * 2
        build = partial(workloads.synthetic, *shape, llm.model_config.vocab_size)
        return workloads.Workload("batch", build)

    offline.run(args, batch, _summarize, warmups=10, runs=30)


def _summarize(result: offline.Result) -> offline.Result:
    latencies = result["runs"]
    average = statistics.fmean(latencies)
    percentiles = {str(p): float(np.percentile(latencies, p)) for p in _PERCENTILES}
    print(f"Avg latency: {average:.4f} seconds")
    for percent, seconds in percentiles.items():
        print(f"{percent}% percentile latency: {seconds:.4f} seconds")
    return {"avg_latency": average, "latencies": latencies, "percentiles": percentiles}
