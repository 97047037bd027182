"""Subcommands of `vllm`."""

from dataclasses import dataclass

from vllm.plugins.registry import Registry


@dataclass(frozen=True)
class Command:
    """An entry point named `bench.latency` is run as `vllm bench latency`.

    `module` has `add_arguments(parser)`, and `run(args)`, which may return an exit status. It is
    imported only to be run, so that `vllm --help` is quick.
    """

    module: str
    summary: str


COMMANDS: Registry[Command] = Registry("commands", "command")
