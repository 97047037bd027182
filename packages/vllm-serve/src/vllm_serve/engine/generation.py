"""Outputs on their way to one caller."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Self

from vllm.api import PreparedRequest, RequestOutput, RequestOutputKind

# Sees new outputs before the caller does. What it raises is raised to the caller in their place.
Check = Callable[[Mapping[int, RequestOutput]], Awaitable[None]]


class Generation:
    """Iterates over new outputs of requests that were submitted together, by their index.

    What arrives while the caller is busy is merged, so a slow caller holds up nobody.
    """

    __slots__ = (
        "_check",
        "_due",
        "_error",
        "_interval",
        "_skips",
        "_updates",
        "_waiter",
        "open",
        "requests",
    )

    def __init__(
        self, requests: list[PreparedRequest], interval: int = 1, check: Check | None = None
    ) -> None:
        self.requests = requests
        self.open = len(requests)  # How many are unfinished.
        self._interval = interval  # After the first, outputs are passed on in groups of this many.
        self._check = check
        self._skips = 0
        self._updates: dict[int, RequestOutput] = {}
        self._due = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    def put(self, request_index: int, output: RequestOutput) -> None:
        earlier = self._updates.get(request_index)
        if earlier is not None and self.requests[request_index].kind is RequestOutputKind.DELTA:
            _prepend(earlier, output)
        self._updates[request_index] = output
        self.open -= output.finished
        if self._skips and not output.finished:
            self._skips -= 1
        else:
            self._skips = self._interval - 1
            self._wake()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[int, RequestOutput]:
        if not self._due and self.open and self._error is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if not self._updates:
            raise self._error or StopAsyncIteration
        updates, self._updates, self._due = self._updates, {}, False
        if self._check is not None:
            await self._check(updates)
        return updates

    def _wake(self) -> None:
        self._due = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def _prepend(earlier: RequestOutput, later: RequestOutput) -> None:
    completions = {completion.index: completion for completion in earlier.outputs}
    for new in later.outputs:
        if (old := completions.get(new.index)) is not None:
            old.token_ids += new.token_ids
            if old.logprobs is not None:
                old.logprobs += new.logprobs or ()
            new.text, new.token_ids, new.logprobs = old.text + new.text, old.token_ids, old.logprobs
        completions[new.index] = new
    later.outputs = list(completions.values())
    later.prompt_logprobs = earlier.prompt_logprobs or later.prompt_logprobs
