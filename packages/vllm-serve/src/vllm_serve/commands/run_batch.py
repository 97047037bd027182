"""`vllm run-batch -i IN -o OUT --model MODEL`."""

import argparse

from vllm.api import AsyncEngineArgs, importing
from vllm_serve.options import ServiceOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -i IN -o OUT --model MODEL [flags]"
    add = parser.add_argument
    add(
        "-i",
        "--input-file",
        metavar="FILE",
        help="The requests, one on each line, in OpenAI's batch format.",
    )
    add(
        "-o",
        "--output-file",
        metavar="FILE",
        help="The file for the results. An unfinished one is resumed.",
    )
    add("--overwrite", action="store_true", help="Replace the output file, and don't resume it.")
    add("--config", metavar="FILE", help="A YAML file of flags. The command line overrides it.")
    ServiceOptions.add_cli_args(parser)
    AsyncEngineArgs.add_cli_args(parser)
    parser.set_defaults(disable_log_stats=True, usage_error=parser.error)


def run(args: argparse.Namespace) -> None:
    if not (args.input_file and args.output_file):  # Either may come from --config.
        args.usage_error("the arguments -i/--input-file and -o/--output-file are required")
    engine_args, options = AsyncEngineArgs.from_cli_args(args), ServiceOptions.from_cli_args(args)
    with importing():
        from vllm_serve.batch.run import run_batch
    run_batch(args.input_file, args.output_file, args.overwrite, engine_args, options)
