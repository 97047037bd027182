"""Files that published serve commands name, and that aren't needed here."""

import argparse
from pathlib import PurePath

# Each is written on upstream's internals, and registers a parser that is built in here.
_PARSER_PLUGINS = {
    "nano_v3_reasoning_parser.py",
    "nemotron_toolcall_parser_no_streaming.py",
}


def drop_needless_plugins(args: argparse.Namespace) -> list[str]:
    """Returns the arguments that it has unset."""
    names = "reasoning_parser_plugin", "tool_parser_plugin"
    needless = [x for x in names if PurePath(getattr(args, x) or "").name in _PARSER_PLUGINS]
    for name in needless:
        setattr(args, name, None)
    return needless
