"""`vllm serve --dry-run`: every check that needs neither the model's files nor a device."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from vllm.api import (
    AsyncEngineArgs,
    PluginError,
    VLLMValidationError,
    load_chat_template,
    model_free_checks,
    prepare_process,
    refusals,
    without_effect,
)
from vllm_serve import preflight
from vllm_serve.http.app import load_middleware
from vllm_serve.options import ServerOptions, as_flag

T = TypeVar("T")


def dry_run(args: argparse.Namespace, dropped: Sequence[str]) -> int:
    """Prints all that is refused or has no effect, as the arguments `dropped` have none."""
    prepare_process()
    refused = [f"{word!r} is no flag, nor a flag's value." for word in _unknown(args.unrecognized)]
    engine_args = _read(AsyncEngineArgs.from_cli_args, args, refused)
    options = _read(ServerOptions.from_cli_args, args, refused)
    idle, steps = [*map(as_flag, dropped)], []
    if engine_args:
        refused += map(str, refusals(engine_args))
        idle += map(as_flag, without_effect(engine_args))
        steps += model_free_checks(engine_args)
    if options:
        idle += options.without_effect()
        steps += [
            partial(load_chat_template, options.chat_template),
            partial(load_middleware, options.middleware),
            partial(preflight.load_tool_parser, options),
            partial(preflight.check_tls, options),
            partial(preflight.check_tracing, options),
        ]
    if engine_args and options:
        steps.append(partial(preflight.lora_modules, engine_args, options))
        steps.append(partial(preflight.check_headless, engine_args, options))
    for step in steps:
        try:
            step()
        except (VLLMValidationError, PluginError) as error:
            refused.append(str(error))

    for flag in idle:
        print(f"No effect: {flag}")
    for reason in refused:
        print(f"Refused: {reason}")
    if not refused:
        print("The flags are accepted. The model and the devices were not looked at.")
    return 1 if refused else 0


def _unknown(words: list[str]) -> list[str]:
    """Without the flags' values, since one may be a key whose flag is misspelled."""
    return [word.partition("=")[0] for word in words if word.startswith("-")] or words


def _read(
    reader: Callable[[argparse.Namespace], T], args: argparse.Namespace, refused: list[str]
) -> T | None:
    """Goes on without each bad value. None if an error isn't about one that was given."""
    while True:
        try:
            return reader(args)
        except VLLMValidationError as error:
            refused.append(str(error))
            name = (error.parameter or "").removeprefix("--").replace("-", "_")
            if getattr(args, name, None) is None:
                return None
            setattr(args, name, None)
