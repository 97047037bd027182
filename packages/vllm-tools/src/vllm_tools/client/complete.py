"""`vllm complete`."""

import argparse

from vllm_tools.client import prompt_loop

add_arguments = prompt_loop.add_arguments


def run(args: argparse.Namespace) -> int:
    session = prompt_loop.Session(args)
    for text in session.inputs():
        session.ask("/completions", prompt=text)
    return session.status
