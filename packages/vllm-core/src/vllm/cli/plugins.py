"""`vllm plugins [MODEL]`."""

import argparse
from collections.abc import Iterator
from typing import Any

from vllm.config.args import EngineArgs
from vllm.exceptions import PluginError
from vllm.plugins import general
from vllm.plugins.registry import Registry, entry_points, registries

Row = tuple[str, str, str]  # Name, package, state.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [flags]"
    parser.add_argument(
        "model_name",
        metavar="MODEL",
        nargs="?",
        help="Build this model with random weights, and show which kernel each op gets.",
    )
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=None, load_format="dummy", skip_tokenizer_init=True)


def run(args: argparse.Namespace) -> None:
    print(listing())
    if model := args.model_name or args.model:
        from vllm.library.llm_engine import LLMEngine

        args.model = model
        with LLMEngine.from_engine_args(EngineArgs.from_cli_args(args)) as engine:
            print(f"\nkernels for {model} on {engine.vllm_config.device_config.platform}")
            for line in engine.info.kernels:
                print(f"  {line}")


def listing() -> str:
    """Every installed plugin. Each is imported, to see whether it works."""
    groups = {kind: list(_rows(Registry(kind, "plugin"))) for kind in registries()}
    for group in general.GENERAL_GROUP, *general.UNSUPPORTED_GROUPS:
        if rows := list(_upstream_rows(group)):
            groups[group] = rows
    every = [row for rows in groups.values() for row in rows]
    widths = [max((len(row[column]) for row in every), default=0) for column in (0, 1)]
    lines = []
    for kind, rows in groups.items():
        lines.append(kind)
        lines += (f"  {a:{widths[0]}}  {b:{widths[1]}}  {state}" for a, b, state in rows)
    return "\n".join(lines)


def _rows(registry: Registry[Any]) -> Iterator[Row]:
    for name in registry.names():
        package = ""
        try:
            claim = registry.claim(name)
            package, reason = claim.package, claim.missing_extra()
            if reason is None:
                plugin = registry.load(name)
                reason = plugin.unavailable() if registry.kind == "platforms" else None
            state = f"unavailable: {reason}" if reason else "ok"
        except PluginError as error:
            cause = error.__cause__
            state = f"broken: {type(cause).__name__}: {cause}" if cause else f"broken: {error}"
        except Exception as error:
            state = f"broken: {type(error).__name__}: {error}"
        yield name, package, state


def _upstream_rows(group: str) -> Iterator[Row]:
    allowed = general.allow_list()
    for entry in entry_points().select(group=group):
        if allowed is not None and entry.name not in allowed:
            state = "off: not in VLLM_PLUGINS"
        else:
            state = f"broken: {problem}" if (problem := general.run_plugin(entry)) else "ok"
        yield entry.name, entry.dist.name if entry.dist else "", state
