"""What schemas and tools cost: output tokens a second with and without, on equal token counts.

    python benchmarks/structured_output.py --model benchmarks/shapes/llama-3-8b \
        --load-format dummy --tokenizer FOLDER

No schema or call can be completed within the output's length, so each token needs a real mask.
With tools that need not be called, the text is only watched for a call's start. Runs alternate, and
the median of each kind is reported, through `LLM.generate` and step by step.
"""

import json
import statistics
import time
from pathlib import Path

from vllm import LLM, EngineArgs, SamplingParams
from vllm.config.parser import FlexibleArgumentParser
from vllm.parsers.plan import Parsers
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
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


def generate(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)


def step(llm, prompts, params):
    """As a server's engine runs them: no step waits long for a mask."""
    engine, finished = llm.llm_engine, []
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, params)
    while engine.has_unfinished_requests():
        finished += [output for output in engine.step() if output.finished]
    return finished


def run(llm, args, way, constraint, seed):
    """In seconds."""
    lengths = (args.input_len,) * 2, (args.output_len,) * 2
    requests = workloads.synthetic(args.requests, *lengths, llm.model_config.vocab_size, seed)
    params = SamplingParams(
        temperature=workloads.TEMPERATURE,
        max_tokens=args.output_len,
        ignore_eos=True,
        structured_outputs=constraint,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    start = time.perf_counter()
    outputs = way(llm, [prompt for prompt, _ in requests], params)
    seconds = time.perf_counter() - start
    if {len(output.outputs[0].token_ids) for output in outputs} != {args.output_len}:
        raise RuntimeError(f"A request ended early: {[output.error for output in outputs]}")
    return seconds


def main():
    parser = FlexibleArgumentParser(description=__doc__.partition("\n")[0])
    for flag, default in ("requests", 64), ("input-len", 128), ("output-len", 256), ("runs", 3):
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"Default: {default}.")
    parser.add_argument("--output-json", metavar="FILE")
    args = EngineArgs.add_cli_args(parser).parse_args()
    with LLM(**vars(EngineArgs.from_cli_args(args))) as llm:
        kinds = constraints(llm.get_tokenizer())
        cases = [(way, name) for way in (generate, step) for name in kinds]
        seconds, report = {case: [] for case in cases}, {"generate": {}, "step": {}}
        warm_up = cases[: len(kinds)]
        for seed, (way, name) in enumerate(warm_up + cases * args.runs):
            seconds[way, name].append(elapsed := run(llm, args, way, kinds[name], seed))
            print(f"{way.__name__}, {name}: {elapsed:.3f} s", flush=True)
    for (way, name), times in seconds.items():
        rate = args.requests * args.output_len / statistics.median(times[-args.runs :])
        results = report[way.__name__]
        results[name] = {"rate": rate, "runs": times[-args.runs :]}
        results[name]["cost"] = cost = 1 - rate / results["none"]["rate"]
        print(f"{way.__name__}, {name}: {rate:,.0f} tokens/s, a cost of {cost:.1%}")
    if args.output_json:
        Path(args.output_json).write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
