"""`vllm bench serve`."""

import argparse
import json
import math
import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from vllm.api import VLLMValidationError, checks
from vllm_tools.bench import load, serve_report, workloads
from vllm_tools.client.http import Client, ServerError

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# flag: (default, minimum, help)
_COUNTS = {
    "--num-prompts": (1000, 1, "The number of requests."),
    "--max-concurrency": (None, 1, "The most requests in flight at once."),
    "--num-warmups": (None, 0, "Untimed requests first: 1, or with --workload one whole run."),
    "--random-input-len": (1024, 1, "Tokens in a random prompt, after the prefix."),
    "--random-output-len": (128, 1, "Tokens in the reply to a random prompt."),
    "--random-prefix-len": (0, 0, "Tokens that all prompts start with."),
    "--prefix-repetition-num-prefixes": (10, 1, "The number of different prefixes."),
    "--prefix-repetition-prefix-len": (256, 1, "Tokens in each repeated prefix."),
    "--prefix-repetition-suffix-len": (256, 1, "A prompt's tokens after its repeated prefix."),
    "--prefix-repetition-output-len": (128, 1, "Tokens in a reply, for prefix_repetition."),
    "--sharegpt-output-len": (None, 1, "Tokens in a ShareGPT reply, if not the dataset's."),
    "--vocab-size": (10_000, 1, "Random token ids stay below this."),
    "--seed": (None, 0, "The prompts' seed. Unset, each run's are new to the prefix cache."),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags]"
    add = parser.add_argument
    add("--base-url", metavar="URL", help="The server's URL, in place of --host and --port.")
    add("--host", default="127.0.0.1", help="The server's host. Default: %(default)s.")
    add("--port", type=int, default=8000, help="The server's port. Default: %(default)s.")
    add(
        "--api-key",
        metavar="KEY",
        help="The server's API key. Default: OPENAI_API_KEY, or else VLLM_API_KEY.",
    )
    add(
        "--backend",
        choices=["openai", "vllm", "openai-chat"],
        default="openai",
        help="The API to call: openai-chat is chat, and the others completions.",
    )
    add(
        "--endpoint", metavar="PATH", help=f"The path to call. Default: {_COMPLETIONS}, or {_CHAT}."
    )
    add("--model", help="The model to use. Default: the first that the server lists.")
    add(
        "--served-model-name",
        metavar="NAME",
        help="The model's name on the server, if it isn't --model.",
    )
    add("--tokenizer", help="The tokenizer for chat and ShareGPT prompts, if not the model's.")
    add("--trust-remote-code", action="store_true", help="Run code that comes with the tokenizer.")
    add(
        "--workload",
        choices=list(workloads.WORKLOADS),
        help="A reference workload to run, in place of a dataset.",
    )
    add(
        "--dataset-name",
        choices=["random", "prefix_repetition", "sharegpt"],
        default="random",
        help="The source of prompts. Default: %(default)s.",
    )
    add("--dataset-path", metavar="FILE", help="A ShareGPT JSON file.")
    for flag, (default, _, about) in _COUNTS.items():
        shown = f" Default: {default}." if default else ""
        add(flag, type=int, default=default, metavar="N", help=about + shown)
    add(
        "--random-range-ratio",
        type=float,
        default=0,
        metavar="X",
        help="The fraction by which random lengths vary.",
    )
    add(
        "--request-rate",
        type=float,
        metavar="X",
        help="Requests a second. Default: inf, or the workload's.",
    )
    add(
        "--burstiness",
        type=float,
        default=1,
        metavar="X",
        help="The shape of the arrival times: 1 is Poisson, and less is burstier.",
    )
    add(
        "--ignore-eos",
        action="store_true",
        help="Generate past EOS. Always on, except for ShareGPT.",
    )
    add(
        "--temperature",
        type=float,
        metavar="X",
        help="The sampling temperature. Default: the server's, or the workload's.",
    )
    add(
        "--top-p",
        type=float,
        metavar="X",
        help="Sample from the likeliest tokens whose probabilities add up to this.",
    )
    add("--top-k", type=int, metavar="N", help="Sample from this many of the likeliest tokens.")
    add(
        "--extra-body",
        type=json.loads,
        default={},
        metavar="JSON",
        help="Fields to add to each request.",
    )
    add(
        "--percentile-metrics",
        default="ttft,tpot,itl,e2el",
        metavar="LIST",
        help="The metrics to report percentiles of. Default: %(default)s.",
    )
    add(
        "--metric-percentiles",
        default="99",
        metavar="LIST",
        help="The percentiles to report, such as 50,90,99.",
    )
    add(
        "--goodput",
        nargs="+",
        default=[],
        metavar="NAME:MS",
        help="Report goodput under these bounds on ttft, tpot or e2el.",
    )
    add("--save-result", action="store_true", help="Save the results as JSON, in --result-dir.")
    add("--result-dir", default=".", metavar="FOLDER", help="The folder for saved results.")
    add(
        "--result-filename",
        "--output-json",
        metavar="FILE",
        help="Save the results under this name.",
    )
    add("--disable-tqdm", action="store_true", help="Show no progress bar.")


def run(args: argparse.Namespace) -> int:
    for flag, (_, minimum, _) in _COUNTS.items():
        if (value := getattr(args, flag[2:].replace("-", "_"))) is not None:
            checks.integer(flag, value, minimum)
    if args.request_rate is None:
        args.request_rate = workloads.REQUEST_RATES.get(args.workload, math.inf)
    for flag, value in ("--request-rate", args.request_rate), ("--burstiness", args.burstiness):
        if not value > 0:
            checks.refuse(flag, value, "above 0")
    checks.number("--random-range-ratio", args.random_range_ratio, 0, 1)
    checks.mapping("--extra-body", args.extra_body)
    if args.dataset_name == "sharegpt" and not args.dataset_path:
        checks.refuse("--dataset-path", None, "given with --dataset-name sharegpt")
    summary = serve_report.Summary(args.percentile_metrics, args.metric_percentiles, args.goodput)
    result = uvloop.run(_measure(args, summary))
    print(serve_report.table(result), flush=True)
    if args.save_result or args.result_filename:
        name = args.result_filename or f"{args.backend}-{result['date']}.json"
        _save(result, Path(args.result_dir) / name)
    return int(result["failed"] > 0)


async def _measure(args: argparse.Namespace, summary: serve_report.Summary) -> dict[str, Any]:
    path = args.endpoint or (_CHAT if args.backend == "openai-chat" else _COMPLETIONS)
    seed = random.getrandbits(48) if args.seed is None else args.seed
    async with Client(args.base_url or f"http://{args.host}:{args.port}", args.api_key) as client:
        model = args.served_model_name or args.model or await client.first_model("/v1/models")
        chat = path.endswith("/chat/completions")
        tokenizer = None
        if chat or args.dataset_name == "sharegpt":
            from vllm.api import get_tokenizer

            name = args.tokenizer or args.model or model
            tokenizer = get_tokenizer(name, trust_remote_code=args.trust_remote_code)
        bodies = partial(_bodies, args, model, tokenizer if chat else None)
        timed = _requests(args, tokenizer, seed)
        count = args.num_warmups
        count = (len(timed) if args.workload else 1) if count is None else count
        # Random ids of the same lengths, so that they leave nothing timed in the prefix cache.
        rng = random.Random(f"warm-up {seed}")
        warm = [
            (rng.choices(range(args.vocab_size), k=len(prompt)), length)
            for prompt, length in timed[:count]
        ]
        send = partial(load.send_all, client, path, concurrency=args.max_concurrency)
        for timing in (await send(bodies(warm), [0] * len(warm), progress=False))[0]:
            if timing.error:
                raise ServerError(f"A warm-up request failed. {timing.error}")
        delays = workloads.arrivals(len(timed), args.request_rate, args.burstiness)
        timings, seconds = await send(bodies(timed), delays, progress=not args.disable_tqdm)
    settings = {
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "backend": args.backend,
        "model_id": model,
        "workload": args.workload or args.dataset_name,
        "seed": seed,
        "num_prompts": len(timed),
        "request_rate": "inf" if args.request_rate == math.inf else args.request_rate,
        "burstiness": "inf" if args.burstiness == math.inf else args.burstiness,
        "max_concurrency": args.max_concurrency,
    }
    return settings | summary.of(timings, seconds)


def _requests(args: argparse.Namespace, tokenizer: Any, seed: int) -> workloads.Requests:
    count, vocab_size, ratio = args.num_prompts, args.vocab_size, args.random_range_ratio

    def around(length: int) -> tuple[int, int]:
        return max(math.floor(length * (1 - ratio)), 1), math.ceil(length * (1 + ratio))

    if args.workload:
        return workloads.reference(args.workload, vocab_size).build(seed)
    if args.dataset_name == "sharegpt":
        return workloads.sharegpt(args.dataset_path, tokenizer, count, args.sharegpt_output_len)
    if args.dataset_name == "random":
        lengths = around(args.random_input_len), around(args.random_output_len)
        return workloads.synthetic(count, *lengths, vocab_size, seed, args.random_prefix_len)
    lengths = around(args.prefix_repetition_suffix_len), around(args.prefix_repetition_output_len)
    rng = random.Random(f"prefixes {seed}")
    prefixes = [
        rng.choices(range(vocab_size), k=args.prefix_repetition_prefix_len)
        for _ in range(args.prefix_repetition_num_prefixes)
    ]
    own = workloads.synthetic(count, *lengths, vocab_size, seed)
    return [(prefixes[i % len(prefixes)] + ids, length) for i, (ids, length) in enumerate(own)]


def _bodies(
    args: argparse.Namespace, model: str, chat_tokenizer: Any, requests: workloads.Requests
) -> list[dict[str, Any]]:
    shared = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k")}
    shared = {name: value for name, value in shared.items() if value is not None}
    if args.workload:
        shared.setdefault("temperature", workloads.TEMPERATURE)
    if args.ignore_eos or args.workload or args.dataset_name != "sharegpt":
        shared["ignore_eos"] = True

    def prompt(ids: list[int]) -> dict[str, Any]:
        if chat_tokenizer is None:
            return {"prompt": ids}
        text = chat_tokenizer.decode(ids, skip_special_tokens=True)
        return {"messages": [{"role": "user", "content": text}]}

    return [
        {"model": model, **prompt(ids), "max_tokens": length, **shared, **args.extra_body}
        for ids, length in requests
    ]


def _save(result: dict[str, Any], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result, indent=2) + "\n")
    except OSError as error:
        raise VLLMValidationError(f"The result can't be saved: {error}") from error
