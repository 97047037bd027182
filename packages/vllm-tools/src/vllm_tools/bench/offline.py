"""What the offline benchmarks share: their flags, one engine, and timed runs on it."""

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.api import (
    LLM,
    PLATFORMS,
    VERSION,
    EngineArgs,
    RequestOutputKind,
    SamplingParams,
    VLLMValidationError,
    checks,
)
from vllm_tools.bench import arrivals, profile, workloads
from vllm_tools.bench.workloads import Workload

Result = dict[str, Any]

_LATENCIES = {"first_token_ms": "first token", "gap_ms": "gap between tokens"}


def count(minimum: int) -> Callable[[str], int]:
    """The type of a flag that counts something."""

    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL [flags]"
    add, names = parser.add_argument, list(workloads.WORKLOADS)
    about = (
        f"Reference workloads to run in turn, in place of the other prompts: {', '.join(names)}."
    )
    add("--workload", nargs="+", choices=names, metavar="NAME", help=about)
    runs = "Timed runs, of which the median is reported."
    add("--runs", "--num-iters", type=count(1), metavar="N", help=runs)
    add("--num-iters-warmup", type=count(0), metavar="N", help="Untimed warm-up runs.")
    add("--n", type=count(1), default=1, metavar="N", help="Completions for each prompt.")
    add(
        "--temperature",
        type=float,
        metavar="X",
        help="The sampling temperature. Default: 1, or 0.6 with --workload.",
    )
    add(
        "--top-p",
        type=float,
        metavar="X",
        help="Sample from the likeliest tokens whose probabilities add up to this.",
    )
    add("--top-k", type=int, metavar="N", help="Sample from this many of the likeliest tokens.")
    spacing = "The spacing of `arrivals`: 1, the default, is Poisson, and inf is even."
    add("--burstiness", type=float, default=1, metavar="X", help=spacing)
    add("--disable-detokenize", action="store_true", help="Leave out turning tokens into text.")
    add("--output-json", metavar="FILE", help="Save the results in this file.")
    add(
        "--profile",
        action="store_true",
        help="Profile some steps of one more run, after the timed ones.",
    )
    add(
        "--profile-steps",
        type=count(1),
        default=32,
        metavar="N",
        help="The number of steps to profile. Default: 32.",
    )
    add(
        "--profile-skip",
        type=count(0),
        metavar="N",
        help="The first step to profile. Default: the run's middle.",
    )
    add("--profile-result-dir", metavar="FOLDER", help="Save each profile as a Chrome trace.")
    EngineArgs.add_cli_args(parser)


def run(
    args: argparse.Namespace,
    own_workload: Callable[[LLM], Workload],
    summarize: Callable[[Result], Result],
    warmups: int = 1,
    runs: int = 1,
) -> None:
    """Measure `--workload`, or else the command's own, whose default counts are given here."""
    if args.workload:
        warmups = runs = 1
    warmups = warmups if args.num_iters_warmup is None else args.num_iters_warmup
    SamplingParams(n=args.n, temperature=args.temperature, top_p=args.top_p, top_k=args.top_k)
    if not args.burstiness > 0:
        checks.refuse("--burstiness", args.burstiness, "above 0")
    with _start(args) as llm:
        report = _describe(llm)
        _save(report, args.output_json)
        chosen = [
            workloads.reference(name, llm.model_config.vocab_size) for name in args.workload or ()
        ] or [own_workload(llm)]
        for workload in chosen:
            _check_fit(workload, llm.model_config.max_model_len)
        bench = _Bench(llm, args)
        for workload in chosen:
            result = bench.measure(workload, warmups, args.runs or runs)
            report["workloads"][workload.name] = result
            if len(chosen) == 1:
                report |= summarize(result)
            _save(report, args.output_json)  # Now, in case a later step fails.
            if args.profile:
                result["profile"] = bench.profile(workload, result["steps"])
                _save(report, args.output_json)


class _Bench:
    def __init__(self, llm: LLM, args: argparse.Namespace) -> None:
        self._llm, self._args = llm, args
        self._seeds = itertools.count()

    def measure(self, workload: Workload, warmups: int, runs: int) -> Result:
        results = [self._time(workload) for _ in range(warmups + runs)][warmups:]
        seconds = [result.pop("seconds") for result in results]
        result, median = results[-1], statistics.median(seconds)
        counted = "prompt" if result["output_tokens"] <= result["sequences"] else "output"
        rates = [result[f"{counted}_tokens"] / elapsed for elapsed in seconds]
        rate = result[f"{counted}_tokens"] / median
        spread = f" (median of {runs}: {min(rates):,.1f} to {max(rates):,.1f})" * (runs > 1)
        print(
            f"{workload.name}: {rate:,.1f} {counted} tokens/s{spread}; {median:.3f} s, "
            f"{result['steps']} steps, {result['preemptions']} preemptions",
            flush=True,
        )
        for key, label in _LATENCIES.items():
            if key in result:
                result[key] = {
                    p: statistics.median(x[key][p] for x in results) for p in result[key]
                }
                print(f"  {label}:", ", ".join(f"{p} {ms:.1f} ms" for p, ms in result[key].items()))
        timing = {"rate": rate, "rate_of": f"{counted}_tokens", "seconds": median, "runs": seconds}
        return timing | result

    def profile(self, workload: Workload, total_steps: int) -> Result:
        args, engine = self._args, self._llm.llm_engine
        skip = max(total_steps - args.profile_steps, 0) // 2
        if args.profile_skip is not None:
            skip = min(args.profile_skip, total_steps - 1)
        ids = [
            engine.add_request(f"profile-{i}", prompt, params)
            for i, (prompt, params) in enumerate(zip(*self._fresh(workload), strict=True))
        ]
        folder = args.profile_result_dir
        trace = Path(folder) / f"{workload.name}.pt.trace.json.gz" if folder else None
        result = profile.record(engine, skip, args.profile_steps, trace)
        engine.abort_request(ids)
        print(profile.table(result), flush=True)
        return result

    def _fresh(self, workload: Workload) -> tuple[list[list[int]], list[SamplingParams]]:
        """Prompts from a new seed, none of which is in the prefix cache."""
        args, requests = self._args, workload.build(next(self._seeds))
        self._llm.reset_prefix_cache()
        kind = RequestOutputKind.DELTA if workload.request_rate else RequestOutputKind.FINAL_ONLY
        return [prompt for prompt, _ in requests], [
            SamplingParams(
                n=args.n,
                temperature=workload.temperature if args.temperature is None else args.temperature,
                top_p=args.top_p,
                top_k=args.top_k,
                max_tokens=length,
                ignore_eos=True,
                detokenize=not args.disable_detokenize,
                output_kind=kind,
            )
            for _, length in requests
        ]

    def _time(self, workload: Workload) -> Result:
        prompts, params = self._fresh(workload)
        before, start = self._llm.llm_engine.stats(), time.perf_counter()
        if workload.request_rate:
            delays = workloads.arrivals(len(prompts), workload.request_rate, self._args.burstiness)
            outputs, latencies = arrivals.stream(self._llm.llm_engine, prompts, params, delays)
        else:
            outputs, latencies = self._llm.generate(prompts, params, use_tqdm=False), {}
        seconds, after = time.perf_counter() - start, self._llm.llm_engine.stats()
        if failure := next((output.error for output in outputs if output.error), None):
            raise failure
        completions = [completion for output in outputs for completion in output.outputs]
        return {
            **latencies,
            "seconds": seconds,
            "requests": len(prompts),
            "sequences": len(prompts) * self._args.n,
            "prompt_tokens": sum(map(len, prompts)),
            "cached_tokens": sum(x.num_cached_tokens or 0 for x in outputs if x.finished),
            "output_tokens": sum(len(completion.token_ids) for completion in completions),
            "steps": after.steps - before.steps,
            "preemptions": after.preemptions - before.preemptions,
        }


def _start(args: argparse.Namespace) -> LLM:
    folder = Path(args.tokenizer or args.model).expanduser()
    if folder.is_dir() and not any([*folder.glob("tokenizer*"), *folder.glob("vocab*")]):
        args.skip_tokenizer_init = True  # A bare shape.
    return LLM(**vars(EngineArgs.from_cli_args(args)))


def _describe(llm: LLM) -> Result:
    """Call this straight after the start, which it times."""
    ready, start = _process_age(), time.perf_counter()
    llm.generate([0], SamplingParams(max_tokens=1), use_tqdm=False)
    first_token = None if ready is None else ready + time.perf_counter() - start
    if ready is not None:
        print(f"From process start: ready in {ready:.1f} s, first token in {first_token:.1f} s")
    platform = llm.llm_engine.vllm_config.device_config.platform
    return {
        "version": VERSION,
        "model": llm.model_config.model,
        "dtype": str(llm.model_config.dtype).removeprefix("torch."),
        "platform": platform,
        "hardware": PLATFORMS.load(platform).describe(),
        "kernels": llm.llm_engine.info.kernels,
        "seconds_to_ready": ready,
        "seconds_to_first_token": first_token,
        "workloads": {},
    }


def _process_age() -> float | None:
    """Seconds since this process started, on Linux."""
    if not (stat := Path("/proc/self/stat")).exists():
        return None
    ticks = int(stat.read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def _check_fit(workload: Workload, max_model_len: int) -> None:
    """The engine would cut outputs short, and the rate would be of another workload."""
    longest = max(len(prompt) + length * (length > 1) for prompt, length in workload.build(0))
    if longest > max_model_len:
        checks.refuse("max_model_len", max_model_len, f"at least {longest} for {workload.name!r}")


def _save(report: Result, path: str | None) -> None:
    if path is None:
        return
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise VLLMValidationError(f"--output-json can't be written: {error}") from error
