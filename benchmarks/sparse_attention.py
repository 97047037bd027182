"""The time of a decode step at a long context: DeepSeek V3.2, against V3's dense attention.

    python benchmarks/sparse_attention.py --output-json sparse.json

It runs the model's first three layers, which have no experts, with its head and the sampler.
Weights are random. So is the cache, which no prompt fills: each request has its own shuffled
blocks, and its chosen keys lie scattered over all of them.
The defaults take 45 GiB.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch

from vllm import EngineArgs
from vllm.engine.local_executor import LocalExecutor
from vllm.layers.attention import Attention
from vllm.scheduler.plan import Admission, StepPlan
from vllm.types.messages import Sampling

_SHAPE = Path(__file__).parent / "shapes" / "deepseek-v3.2"
_DENSE = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "index_topk": None,
}
_BLOCK, _WARM_UP = 64, 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=_SHAPE, type=Path, help="A folder with a config.json.")
    add("--context", type=int, default=128000)
    add("--layers", type=int, default=3)
    add("--batches", type=int, nargs="+", default=[1, 8, 32, 64])
    add("--steps", type=int, default=20)
    add("--output-json", type=Path)
    return parser.parse_args()


class RandomCacheExecutor(LocalExecutor):
    @torch.inference_mode()
    def fill_cache(self) -> None:
        for layer in self._runner.model.modules():
            if isinstance(layer, Attention):
                for part in layer.cache.split(4096):
                    part.normal_()


def measure(overrides: dict, args: argparse.Namespace) -> dict[int, float]:
    """Milliseconds a step, by the number of requests."""
    most, length = max(args.batches), args.context + _WARM_UP + args.steps
    columns = -(-length // _BLOCK)
    engine_args = EngineArgs(
        model=str(args.model),
        load_format="dummy",
        skip_tokenizer_init=True,
        hf_overrides={"num_hidden_layers": args.layers} | overrides,
        max_model_len=length,
        max_num_seqs=most,
        max_num_batched_tokens=most,
        block_size=_BLOCK,
        num_gpu_blocks_override=most * columns,
    )
    executor, times = RandomCacheExecutor(engine_args.create_engine_config()), {}
    executor.fill_cache()
    blocks = np.random.default_rng(0).permutation(most * columns) + 1
    table = [(*divmod(place, columns), block) for place, block in enumerate(blocks.tolist())]
    for batch in args.batches:
        rows, waits = list(range(batch)), []
        admissions = [Admission(row, [row], 1, Sampling(temperature=1)) for row in rows]
        for step in range(_WARM_UP + args.steps):
            starts, ones = [args.context + step] * batch, [1] * batch
            inputs = {row: [row + step] for row in rows}
            executor.forward(
                StepPlan(admissions, [table], rows, rows, starts, ones, [True] * batch, [], inputs)
            )
            waits.append(executor.sample(None))
            admissions, table = [], []
            if step == _WARM_UP - 1:
                waits[-1]()
                started = time.perf_counter()
        waits[-1]()
        times[batch] = (time.perf_counter() - started) / args.steps * 1000
    print("; ".join(x for x in executor.kernels if x.startswith(("Attention", "Index", "Sparse"))))
    executor.close()
    return times


def main() -> None:
    args = parse_arguments()
    sparse, dense, report = measure({}, args), measure(_DENSE, args), {}
    for batch in args.batches:
        times = {"sparse_ms": sparse[batch], "dense_ms": dense[batch]}
        times["speedup"] = dense[batch] / sparse[batch]
        report[batch] = {name: round(value, 2) for name, value in times.items()}
        print(f"{batch} requests of {args.context} tokens, {args.layers} layers: {report[batch]}")
    if args.output_json:
        args.output_json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
