"""What `vllm chat` and `vllm complete` share: flags, the prompt loop and a streamed reply."""

import argparse
import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vllm_tools.client.http import Client, ServerError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--url",
        default="http://localhost:8000/v1",
        help="The server's base URL. Default: %(default)s.",
    )
    add(
        "--model-name",
        metavar="NAME",
        help="The model to use. Default: the first that the server lists.",
    )
    add(
        "--api-key",
        metavar="KEY",
        help="The server's API key. Default: OPENAI_API_KEY, or else VLLM_API_KEY.",
    )
    add("-q", "--quick", metavar="TEXT", help="Send one prompt, print the reply and exit.")
    add("--max-tokens", type=int, metavar="N", help="The most tokens in a reply.")
    add(
        "--temperature",
        type=float,
        metavar="X",
        help="The sampling temperature. Default: the server's.",
    )
    add("--stats", action="store_true", help="Print the speed after each reply.")


class Session:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._model = args.model_name or asyncio.run(self._first_model())
        self.status = 0

    def inputs(self) -> Iterator[str]:
        """`--quick`, or else each line until the input's end."""
        if self._args.quick is not None:
            yield self._args.quick
            return
        if interactive := sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives `input` a history)
            print(f"Using {self._model}. End with Ctrl-D.", file=sys.stderr)
        with suppress(EOFError):
            while True:
                if (line := input("> " * interactive).removeprefix("\ufeff").rstrip("\r")).strip():
                    yield line

    def ask(self, path: str, **body: Any) -> str | None:
        """Print the reply as it comes, and return it. An error ends only this turn."""
        given = {"max_tokens": self._args.max_tokens, "temperature": self._args.temperature}
        body |= {name: value for name, value in given.items() if value is not None}
        try:
            return asyncio.run(self._stream(path, body | {"model": self._model}))
        except ServerError as error:
            print(f"error: {error}", file=sys.stderr)
            self.status = 1
            return None

    async def _first_model(self) -> str:
        async with Client(self._args.url, self._args.api_key) as client:
            return await client.first_model("/models")

    async def _stream(self, path: str, body: dict[str, Any]) -> str:
        start, first, tokens, texts = time.perf_counter(), 0.0, 0, []
        async with Client(self._args.url, self._args.api_key) as client:
            async for chunk in client.stream(path, body):
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                for choice in chunk["choices"]:
                    delta = choice.get("delta", {})
                    texts.append(choice.get("text") or delta.get("content") or "")
                    _show(delta.get("reasoning") or "", sys.stderr)
                    _show(texts[-1], sys.stdout)
                    if not first and (texts[-1] or delta.get("reasoning")):
                        first = time.perf_counter()
        print()
        if self._args.stats and first:
            rate = (tokens - 1) / (time.perf_counter() - first)
            stats = f"TTFT: {1000 * (first - start):.0f} ms, {tokens} tokens, {rate:.1f} tokens/s"
            print(stats, file=sys.stderr)
        return "".join(texts)


# A model's text must not drive the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10}, "\ufffd")


def _show(text: str, stream: Any) -> None:
    print(text.translate(_CONTROLS) if stream.isatty() else text, end="", file=stream, flush=True)
