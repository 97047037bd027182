"""What schemas and tools cost: output tokens a second with and without, on equal token counts.

    python benchmarks/structured_output.py --model benchmarks/shapes/llama-3-8b \
        --load-format dummy --tokenizer FOLDER

No schema or call can be completed within the output's length, so each token needs a real mask.
With tools that need not be called, the text is only watched for a call's start. Runs alternate, and
the median of each kind is reported. The last run's tokens are then replayed with no model, which
shows a server's time on a step's masks: it gives each sequence a thread.
"""

import json
import math
import statistics
import time
from pathlib import Path

import numpy as np

from vllm import LLM, EngineArgs, SamplingParams
from vllm.config.parser import FlexibleArgumentParser
from vllm.engine.mask_workers import MaskWorkers, Task
from vllm.frontend.constraints import SpecBuilder
from vllm.parsers.plan import Parsers
from vllm.sampling_params import StructuredOutputsParams
from vllm.structured.compiler import GrammarCompiler
from vllm_tools.bench import workloads


def records(**properties):
    record = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "array", "items": record, "minItems": 1000}


SCHEMAS = {
    # Random weights leave a string only if it is bounded. This walks through every kind of value.
    "records": records(
        name={"type": "string", "maxLength": 40},
        age={"type": "integer", "minimum": 0, "maximum": 120},
        role={"enum": ["admin", "editor", "viewer"]},
        joined={"type": "string", "format": "date"},
        active={"type": "boolean"},
        tags={"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
    ),
    "text": records(title={"type": "string"}, body={"type": "string"}),
}


def constraints(tokenizer):
    """By name. Tools are held as the server holds them."""

    def calls(parser, choice):
        properties = {"path": {"type": "string", "maxLength": 20}, "rows": SCHEMAS["records"]}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        functions = ({"name": f"write_{i}", "parameters": parameters} for i in range(16))
        tools = [{"type": "function", "function": function} for function in functions]
        plan = Parsers(tokenizer, tool_parser=parser, reasoning_parser="none").plan
        return plan({"tools": tools, "tool_choice": choice}, "").structured_outputs

    return {
        "none": None,
        **{name: StructuredOutputsParams(json=schema) for name, schema in SCHEMAS.items()},
        "optional call": calls("hermes", "auto"),
        "JSON call": calls("hermes", "required"),
        "XML call": calls("qwen3_coder", "required"),
    }


def run(llm, args, constraint, seed):
    """Seconds, and each request's tokens."""
    lengths = (args.input_len,) * 2, (args.output_len,) * 2
    requests = workloads.synthetic(args.requests, *lengths, llm.model_config.vocab_size, seed)
    params = SamplingParams(
        temperature=workloads.TEMPERATURE,
        max_tokens=args.output_len,
        ignore_eos=True,
        structured_outputs=constraint,
    )
    start = time.perf_counter()
    outputs = llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
    seconds = time.perf_counter() - start
    tokens = [output.outputs[0].token_ids for output in outputs]
    if {len(each) for each in tokens} != {args.output_len}:
        raise RuntimeError(f"A request ended early: {[output.error for output in outputs]}")
    return seconds, tokens


class Replayed(Task):
    def __init__(self, constraint, tokens, words):
        self.constraint, self.tokens = constraint, iter(tokens)
        self.mask = np.empty(words, np.int32)

    def run(self):
        self.constraint.fill_mask(self.mask)
        self.constraint.advance(next(self.tokens))
        return 1


def replay(llm, constraint, tokens):
    """Milliseconds in each step on building masks and taking tokens."""
    config, tokenizer = llm.llm_engine.vllm_config, llm.get_tokenizer()
    spec = SpecBuilder(config, tokenizer).build(constraint, [])
    compiler = GrammarCompiler(config, tokenizer)
    words = -(-config.model_config.vocab_size // 32)
    tasks = [Replayed(compiler.constraint(spec), each, words) for each in tokens]
    workers, spent = MaskWorkers(), []
    time.sleep(1)  # A backend may prepare in the background, as it does during the prompts' step.
    for _ in tokens[0]:
        start = time.perf_counter()
        workers.submit(tasks, urgent=True)
        workers.wait(tasks, math.inf)
        spent.append((time.perf_counter() - start) * 1e3)
        if error := next((task.error for task in tasks if task.error), None):
            raise error
    compiler.close()
    return spent


def main():
    parser = FlexibleArgumentParser(description=__doc__.partition("\n")[0])
    for flag, default in ("requests", 64), ("input-len", 128), ("output-len", 256), ("runs", 3):
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"Default: {default}.")
    parser.add_argument("--output-json", metavar="FILE")
    args = EngineArgs.add_cli_args(parser).parse_args()
    with LLM(**vars(EngineArgs.from_cli_args(args))) as llm:
        kinds = constraints(llm.get_tokenizer())
        seconds, tokens, report = {name: [] for name in kinds}, {}, {}
        for seed, name in enumerate([*kinds] * (1 + args.runs)):
            elapsed, tokens[name] = run(llm, args, kinds[name], seed)
            seconds[name].append(elapsed)
            print(f"{name}: {elapsed:.3f} s", flush=True)
        for name, constraint in kinds.items():
            rate = args.requests * args.output_len / statistics.median(seconds[name][1:])
            report[name] = result = {"rate": rate, "runs": seconds[name][1:]}
            line = f"{name}: {rate:,.0f} tokens/s"
            if constraint:
                spent = replay(llm, constraint, tokens[name])
                result["cost"] = 1 - rate / report["none"]["rate"]
                result["mask_ms"] = {"mean": statistics.fmean(spent), "most": max(spent)}
                line += f", a cost of {result['cost']:.1%}; masks take "
                line += "{mean:.2f} ms a step, and at most {most:.2f}".format(**result["mask_ms"])
            print(line, flush=True)
    if args.output_json:
        Path(args.output_json).write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
