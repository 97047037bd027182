"""`vllm serve MODEL`."""

import argparse

from vllm.api import AsyncEngineArgs, importing
from vllm_serve.options import ServerOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [flags]"
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="A hub name or a folder.")
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML file of flags. The command line overrides it."
    )
    ServerOptions.add_cli_args(parser)
    AsyncEngineArgs.add_cli_args(parser)
    parser.set_defaults(model=None, usage_error=parser.error)


def run(args: argparse.Namespace) -> int:
    args.model = args.model_tag or args.model
    if args.model is None and len(args.api_key or ()) > 1:  # Or its name would be a valid key.
        args.usage_error("--api-key takes every word after it as a key. Put MODEL before it")
    engine_args, options = AsyncEngineArgs.from_cli_args(args), ServerOptions.from_cli_args(args)
    with importing():
        from vllm_serve.http.launch import serve
    return serve(engine_args, options)
