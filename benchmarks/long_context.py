"""The time to the first token of one long prompt, with and without sparse attention.

    python benchmarks/long_context.py --output-json long.json

The weights are random. A model's layers all cost the same, so by default it keeps only four.
Random weights scatter the chosen diagonals over nearly every tile, which is the worst case for
`sparse`. What `capped` costs hardly depends on the weights.
"""

import argparse
import json
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

from vllm import LLM, SamplingParams
from vllm_models.dual_chunk.reference import DualChunkBackend

_SHAPE = Path(__file__).parent / "shapes" / "qwen2.5-7b-1m"
_VARIANTS = {
    "ordinary": "ordinary attention, which is the same thing up to chunk_size",
    "dense": "dual-chunk attention to every key",
    "sparse": "every tile that a chosen line touches",
    "capped": "the same, within sparse_attention_max_spread",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=_SHAPE, type=Path, help="A folder with a config.json.")
    add("--tokens", type=int, default=262144)
    add("--layers", type=int, default=4)
    add("--variants", nargs="+", choices=_VARIANTS, default=list(_VARIANTS), help=str(_VARIANTS))
    # A middling budget among those published for Qwen2.5-7B-Instruct-1M.
    add("--columns", type=int, default=3048, help="For every head.")
    add("--diagonals", type=int, default=8144, help="For every head.")
    add("--max-spread", type=int, default=4)
    add("--threshold", type=int, default=32768)
    add("--step-tokens", type=int, default=16384)
    add("--output-json", type=Path)
    return parser.parse_args()


def overrides(variant: str, config: dict, args: argparse.Namespace) -> dict:
    pattern = ["vertical_and_slash", args.columns, args.diagonals]
    heads = {str(head): pattern for head in range(config["num_attention_heads"])}
    settings = {
        "sparse_attention_enabled": variant != "dense",
        "sparse_attention_config": [heads] * args.layers,
        "sparse_attention_threshold": args.threshold,
        "sparse_attention_max_spread": args.max_spread if variant == "capped" else 0,
    }
    chunks = None if variant == "ordinary" else settings
    return {
        "num_hidden_layers": args.layers,
        "layer_types": None,
        "dual_chunk_attention_config": chunks,
    }


def measure(variant: str, args: argparse.Namespace) -> dict:
    config = json.loads((args.model / "config.json").read_text())
    prompt = np.random.default_rng(0).integers(config["vocab_size"], size=args.tokens).tolist()
    params, patterns, choose = SamplingParams(max_tokens=1), [None], DualChunkBackend.pattern

    def choose_and_keep(*inputs: object) -> object:
        patterns[0] = choose(*inputs)
        return patterns[0]

    llm = LLM(
        args.model,
        load_format="dummy",
        skip_tokenizer_init=True,
        hf_overrides=overrides(variant, config, args),
        max_model_len=args.tokens + 1,
        max_num_seqs=1,
        max_num_batched_tokens=args.step_tokens,
        enable_prefix_caching=False,
        enforce_eager=True,
    )
    with llm, patch.object(DualChunkBackend, "pattern", choose_and_keep):
        llm.generate([prompt[: args.threshold + 128]], params, use_tqdm=False)  # To warm up.
        started = time.perf_counter()
        llm.generate([prompt], params, use_tqdm=False)
        seconds = time.perf_counter() - started
        kernels = [line for line in llm.llm_engine.info.kernels if line.startswith("Attention")]
    return {
        "seconds": round(seconds, 3),
        "tokens_per_second": round(args.tokens / seconds),
        "share_of_tiles_at_the_end": patterns[0].bands.float().mean().item() if patterns[0] else 1,
        "backend": kernels[0].split()[1],
    }


def main() -> None:
    args = parse_arguments()
    report = {name: value for name, value in vars(args).items() if isinstance(value, int)}
    for variant in args.variants:
        report[variant] = measure(variant, args)
        print(
            f"{variant}, {args.tokens} tokens, {args.layers} layers: {report[variant]}", flush=True
        )
        if args.output_json:
            args.output_json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
