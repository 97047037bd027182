"""Finds the subcommand, and imports only that."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from vllm import exceptions
from vllm.config.parser import FlexibleArgumentParser
from vllm.plugins.commands import COMMANDS
from vllm.plugins.packages import provider
from vllm.version import __version__

# These say what to do, so a traceback would only bury them.
_EXPLAINED = (
    exceptions.VLLMValidationError,
    exceptions.PluginError,
    exceptions.CheckpointError,
    exceptions.NotEnoughMemoryError,
    exceptions.EngineDeadError,
)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = command_words(words)
    if not name:
        return _overview(words)
    parser = FlexibleArgumentParser(prog=" ".join(["vllm", *name]))
    try:
        command = COMMANDS.load(".".join(name))
        parser.description = command.summary
        module = importlib.import_module(command.module)
        module.add_arguments(parser)
        return module.run(parser.parse_args(words[len(name) :])) or 0
    except _EXPLAINED as error:
        if os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG":
            raise
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has gone. Python would fail again, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def command_words(words: list[str]) -> list[str]:
    """The leading words that name a command, whether or not its package is installed."""
    for leading in words[:2], words[:1]:
        name = ".".join(leading)
        if name in COMMANDS or provider(COMMANDS.kind, name):
            return leading
    return []


def _summary(name: str) -> str:
    try:
        return COMMANDS.load(name).summary
    except exceptions.PluginError as error:
        return str(error)


def _overview(words: list[str]) -> int:
    summaries = {name.replace(".", " "): _summary(name) for name in COMMANDS.names()}
    rows = (f"  {name:18}{summary}" for name, summary in summaries.items())
    parser = argparse.ArgumentParser(
        prog="vllm",
        usage="vllm [-h] [-v] COMMAND ...",
        epilog="\n".join(["commands:", *rows, "", "`vllm COMMAND --help` lists its flags."]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    if unknown := parser.parse_known_args(words)[1]:
        given = " ".join(unknown[:2])
        parser.error(f"{given!r} is no command. Use one of: {', '.join(summaries)}.")
    parser.print_help()
    return 0
