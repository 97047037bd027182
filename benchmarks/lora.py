"""What many adapters cost: a reference workload with them, against an engine without LoRA.

    python benchmarks/lora.py --model benchmarks/shapes/llama-3-8b --load-format dummy

Requests take the adapters in turn. Each adapter changes every projection of every layer of a model
that is laid out like Llama. Other flags go to the engine.
"""

import json
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm import LLM, EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils import FlexibleArgumentParser
from vllm_tools.bench import workloads


def save_adapter(folder, config, rank):
    size, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    head = getattr(config, "head_dim", None) or size // heads
    queries, keys = heads * head, config.num_key_value_heads * head
    attention = {"q": (size, queries), "k": (size, keys), "v": (size, keys), "o": (queries, size)}
    mlp = {"gate": (size, inner), "up": (size, inner), "down": (inner, size)}
    tensors = {}
    for layer in range(config.num_hidden_layers):
        for block, projections in ("self_attn", attention), ("mlp", mlp):
            for name, (inputs, outputs) in projections.items():
                module = f"base_model.model.model.layers.{layer}.{block}.{name}_proj"
                for half, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                    tensors[f"{module}.lora_{half}.weight"] = (torch.randn(shape) / 100).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return str(folder)


def measure(engine_args, adapters, args):
    """Output tokens a second: the median of the runs after a first one."""
    rates = []
    with LLM(**vars(engine_args)) as llm:
        workload = workloads.reference(args.workload, llm.model_config.vocab_size)
        for seed in range(1 + args.runs):
            prompts, lengths = zip(*workload.build(seed), strict=True)
            shared = {"temperature": workload.temperature, "ignore_eos": True}
            params = [SamplingParams(max_tokens=length, **shared) for length in lengths]
            chosen = [adapters[i % len(adapters)] for i in range(len(prompts))]
            start = time.perf_counter()
            llm.generate(prompts, params, lora_request=chosen, use_tqdm=False)
            rates.append(sum(lengths) / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def main():
    parser = FlexibleArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="mixed", choices=list(workloads.WORKLOADS))
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--output-json")
    args = EngineArgs.add_cli_args(parser).parse_args()
    plain = replace(EngineArgs.from_cli_args(args), skip_tokenizer_init=True)
    lora = replace(plain, enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank)
    config = plain.create_model_config().hf_config
    with tempfile.TemporaryDirectory() as root:
        adapters = [
            LoRARequest(str(i), i, save_adapter(Path(root, str(i)), config, args.rank))
            for i in range(1, args.adapters + 1)
        ]
        rates = {"adapted": measure(lora, adapters, args), "base": measure(plain, [None], args)}
    print(
        f"{args.workload}: {rates['adapted']:,.1f} output tokens/s with {args.adapters} adapters, "
        f"{rates['base']:,.1f} without: {rates['adapted'] / rates['base']:.1%}"
    )
    if args.output_json:
        Path(args.output_json).write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
