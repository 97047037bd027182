"""A small client of an OpenAI-compatible server, for the commands that talk to one."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import aiohttp
import msgspec

from vllm.api import VLLMValidationError


class ServerError(VLLMValidationError):
    """The server can't be reached, or refused."""


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._url = url.rstrip("/")
        key = api_key or os.environ.get("OPENAI_API_KEY") or os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            headers={"Authorization": f"Bearer {key.strip()}"} if key else {},
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def first_model(self, path: str) -> str:
        with self._explained():
            async with self._session.get(self._url + path) as response:
                await _check(response)
                return (await response.json())["data"][0]["id"]

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """A streamed reply's chunks, the last of which has the usage."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        headers, rest, done = {"Content-Type": "application/json"}, b"", False
        with self._explained():
            data = msgspec.json.encode(body)
            async with self._session.post(self._url + path, data=data, headers=headers) as response:
                await _check(response)
                async for piece in response.content.iter_any():
                    *lines, rest = (rest + piece).split(b"\n")
                    for line in lines:
                        if not line.startswith(b"data:"):
                            continue
                        if done := line[5:].strip() == b"[DONE]":
                            break
                        if "error" in (chunk := msgspec.json.decode(line[5:])):
                            raise ServerError(_message(chunk))
                        yield chunk
        if not done:
            raise ServerError("The stream ended early.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ServerError:
            raise
        except (aiohttp.ClientError, OSError, ValueError, LookupError) as error:
            raise ServerError(
                f"No answer from {self._url} ({type(error).__name__}: {error}). Check the address, "
                "and that `vllm serve` is ready."
            ) from error


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        with suppress(ValueError, AttributeError):
            text = _message(msgspec.json.decode(text))
        raise ServerError(f"The server answered {response.status}: {text:.1000}")


def _message(body: dict[str, Any]) -> str:
    error = body.get("error", body)
    return str(error.get("message", error) if isinstance(error, dict) else error)
