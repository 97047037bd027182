"""The time of a full update from tensors on the device, and of sleeping and waking.

    python benchmarks/weight_update.py --model benchmarks/shapes/llama-3-8b

The engine starts on dummy weights. Other flags go to it.
"""

import time
from functools import partial
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils import FlexibleArgumentParser


def random_weights(config, device):
    """Under the names that a trainer's model has."""
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config.hf_config).named_parameters()
    room = partial(torch.empty, dtype=config.dtype, device=device)
    return {name: room(x.shape).normal_(float(x.ndim == 1), 0.02) for name, x in shapes}


def seconds(call):
    wait = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def report(name, times):
    print(f"{name}: {median(times):.3f} s, the median of {len(times)}; the first {times[0]:.3f} s")


def main():
    parser = FlexibleArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(load_format="dummy", skip_tokenizer_init=True, gpu_memory_utilization=0.6)
    args = parser.parse_args()
    with LLM(**vars(EngineArgs.from_cli_args(args))) as llm:
        (device,) = llm.collective_rpc(lambda worker: worker.device)[:1]
        weights, runs = random_weights(llm.model_config, device), range(args.runs)
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, detokenize=False)

        def answer():
            (output,) = llm.generate([list(range(5, 70))], params, use_tqdm=False)
            return output.outputs[0].token_ids, output.outputs[0].cumulative_logprob

        before = answer()
        size = sum(tensor.nbytes for tensor in weights.values())
        print(f"{len(weights)} tensors, {size / 2**30:.2f} GiB")
        report("Update, as a dict", [seconds(lambda: llm.load_weights(weights)) for _ in runs])
        report(
            "Update, a tensor at a time",
            [seconds(lambda: llm.load_weights(iter(weights.items()))) for _ in runs],
        )
        after = answer()
        assert after != before, "The update changed nothing."

        for level in 2, 1:
            times = {"sleep": [], "wake weights": [], "wake cache and graphs": []}
            for _ in runs:
                times["sleep"].append(seconds(partial(llm.sleep, level)))
                if device.type != "cpu":
                    free, total = torch.get_device_module(device).mem_get_info()
                    print(f"Asleep, the engine holds {(total - free - size) / 2**30:.2f} GiB.")
                times["wake weights"].append(seconds(partial(llm.wake_up, ["weights"])))
                if level == 2:
                    llm.load_weights(weights)
                times["wake cache and graphs"].append(seconds(partial(llm.wake_up, ["kv_cache"])))
                assert answer() == after, "Sleep changed the answer."
            for name, each in times.items():
                report(f"Level {level}, {name}", each)


if __name__ == "__main__":
    main()
