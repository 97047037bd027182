"""`vllm serve MODEL`."""

import argparse
import logging

from vllm.api import AsyncEngineArgs, importing, prepare_process
from vllm_serve.commands.recipes import drop_needless_plugins
from vllm_serve.options import ServerOptions, as_flag

logger = logging.getLogger("vllm.serve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [flags]"
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="A hub name or a folder.")
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML file of flags. The command line overrides it."
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Check the flags, list those that are refused or have no effect, and exit.",
    )
    ServerOptions.add_cli_args(parser)
    AsyncEngineArgs.add_cli_args(parser)
    parser.set_defaults(model=None, usage_error=parser.error)


def run(args: argparse.Namespace) -> int:
    args.model = args.model_tag or args.model
    if args.model is None and len(args.api_key or ()) > 1:  # Or its name would be a valid key.
        args.usage_error("--api-key takes every word after it as a key. Put MODEL before it")
    dropped = drop_needless_plugins(args)
    if args.dry_run:
        with importing():
            from vllm_serve.commands.dry_run import dry_run

            return dry_run(args, dropped)
    for name in dropped:
        prepare_process()
        logger.warning("%s has no effect here, as that parser is built in.", as_flag(name))
    engine_args, options = AsyncEngineArgs.from_cli_args(args), ServerOptions.from_cli_args(args)
    if options.headless or engine_args.node_rank:  # Only machine 0 has an engine to serve.
        from vllm_serve.commands.headless import follow

        return follow(engine_args, options)
    with importing():
        from vllm_serve.http.launch import serve
    return serve(engine_args, options)
