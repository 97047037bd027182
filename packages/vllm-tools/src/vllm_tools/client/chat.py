"""`vllm chat`."""

import argparse

from vllm_tools.client import prompt_loop


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt_loop.add_arguments(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="A system message to go first.")


def run(args: argparse.Namespace) -> int:
    session = prompt_loop.Session(args)
    history = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    for text in session.inputs():
        asked = [*history, {"role": "user", "content": text}]
        if (reply := session.ask("/chat/completions", messages=asked)) is not None:
            history = [*asked, {"role": "assistant", "content": reply}]
    return session.status
