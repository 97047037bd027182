"""`vllm plugins new KIND NAME`."""

import argparse
import shlex
from pathlib import Path

from vllm_tools.scaffold.package import KINDS, write_package


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", metavar="KIND", help=f"The kind of plugin: {', '.join(KINDS)}.")
    parser.add_argument("name", metavar="NAME", help="The package will be vllm-NAME.")
    parser.add_argument(
        "--output-dir", type=Path, default=Path(), help="The folder to write the package in."
    )


def run(args: argparse.Namespace) -> None:
    folder = write_package(args.kind, args.name, args.output_dir.expanduser()).absolute()
    install, test = shlex.quote(f"{folder}[test]"), shlex.quote(str(folder))
    print(f"Wrote {folder}. To install and test it:\n\n  pip install -e {install}\n  pytest {test}")
