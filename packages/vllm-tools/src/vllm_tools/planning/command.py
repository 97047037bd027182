"""`vllm plan MODEL`."""

import argparse
import json
import logging
from dataclasses import asdict
from typing import Any

from vllm.api import Card, EngineArgs, format_bytes
from vllm_tools.planning.cards import local_card, named_card
from vllm_tools.planning.plan import CapacityPlan, Planner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [--card NAME] [flags]"
    add = parser.add_argument
    add("model_name", metavar="MODEL", help="A hub name or a folder. Only its config is read.")
    add(
        "--card",
        metavar="NAME",
        help="The device to plan for, such as H100. Default: this machine's.",
    )
    add("--json", action="store_true", help="Print JSON, with sizes in bytes.")
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace) -> int:
    """The status is 3 if the model can't start."""
    args.model = args.model_name
    engine_args = EngineArgs.from_cli_args(args)
    card = named_card(args.card) if args.card else local_card(engine_args.device)
    logging.getLogger("vllm.cache.sizing").disabled = True  # The report says that itself.
    try:
        planner = Planner(card)
        plan = planner.plan(engine_args)
        remedies = [] if plan.fits else list(planner.remedies(engine_args))
    finally:
        logging.getLogger("vllm.cache.sizing").disabled = False
    if args.json:
        others = [{"arguments": change, **asdict(each)} for change, each in remedies]
        summary = {"card": card.name, "memory_bytes": card.memory, "fits": plan.fits}
        print(json.dumps(summary | asdict(plan) | {"remedies": others}, indent=2))
    else:
        print("\n".join(_report(args.model, card, plan) + _advice(plan, remedies)))
    return 0 if plan.max_model_len else 3


def _report(model: str, card: Card, plan: CapacityPlan) -> list[str]:
    verdict = "fits" if plan.fits else "does not fit"
    if not plan.fits and plan.max_model_len:
        verdict = (
            f"fits with {plan.max_model_len:,} of its {plan.wanted_length:,} tokens of context"
        )
    sizes = {"usable": card.memory, "weights": plan.weight_bytes, "a step": plan.step_bytes}
    lines = [f"{model} on {card.name}: {verdict}.", "", "Memory, on each device:"]
    for name, size in (sizes | {"cache": plan.cache_bytes}).items():
        lines.append(f"  {name:8} {format_bytes(size):>11}")
    if plan.loads:
        speeds = f"{card.bandwidth / 1e9:,.0f} GB/s and {card.flops / 1e12:.3g} TFLOP/s"
        lines += [
            "",
            f"Speed limits, at {speeds}:",
            f"  {plan.single_tokens_per_second:,.0f} tokens/s for one short request",
            f"  {plan.prompt_tokens_per_second:,.0f} prompt tokens/s, in 16-bit arithmetic",
            "",
            f"  {'length':>9} {'requests':>9} {'tokens/s':>9}",
            *(f"  {x.length:9,} {x.requests:9,} {x.tokens_per_second:9,.0f}" for x in plan.loads),
        ]
    return lines


def _advice(plan: CapacityPlan, remedies: list[tuple[dict[str, Any], CapacityPlan]]) -> list[str]:
    if plan.fits:
        return []
    if not remedies:
        return ["", "No quantization or parallelism tried makes it fit. Lower --max-model-len."]
    lines = ["", f"A context of {plan.wanted_length:,} tokens fits with any of:"]
    for change, other in remedies:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in change.items())
        lines.append(f"  {flags} (holds {other.loads[-1].requests:,} of that length)")
    return lines
