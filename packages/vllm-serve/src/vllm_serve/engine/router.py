"""Chooses a replica for each prompt."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from vllm.api import BlockHashes, EngineOutput, EngineRequest

_SEQUENCE_TOKENS = 256  # An open sequence weighs as much as a prompt this long.


class ReplicaRouter:
    """A prompt goes where its load would be least: that there already, and what isn't cached.

    Replicas aren't asked what they have cached. Each is taken to hold the latest `blocks` blocks of
    the prompts that it was sent, so being wrong costs only time.
    """

    def __init__(self, replicas: int, block_size: int, blocks: int) -> None:
        self._block_size, self._blocks = block_size, blocks
        self._loads = [0] * replicas  # In tokens.
        self._cached: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(replicas)]
        self._open: dict[int, tuple[int, int]] = {}  # Each one's replica, and tokens to prefill.
        self._last = -1

    def route(self, request: EngineRequest, siblings: Iterable[int] = ()) -> int:
        """`siblings` are the ids of more sequences that go on from the same prompt."""
        prompt, size, count = request.prompt, self._block_size, len(self._loads)
        adapter = ascii(request.adapter.path).encode() if request.adapter else b""
        chain = BlockHashes(prompt, size, request.cache_salt, request.encoder_inputs, adapter)
        hashes = [chain[column] for column in range(min(len(prompt) // size, self._blocks))]
        uncached = [
            len(prompt) - size * len(list(takewhile(cached.__contains__, hashes)))
            for cached in self._cached
        ]
        in_turn = ((self._last + 1 + step) % count for step in range(count))
        self._last = replica = min(in_turn, key=lambda each: self._loads[each] + uncached[each])
        cached = self._cached[replica]
        for block_hash in reversed(hashes):  # So that a prefix outlasts what follows it.
            cached[block_hash] = None
            cached.move_to_end(block_hash)
        while len(cached) > self._blocks:
            cached.popitem(last=False)
        to_prefill = {request.id: uncached[replica]} | dict.fromkeys(siblings, 0)
        for sequence, tokens in to_prefill.items():
            self._open[sequence] = replica, tokens
            self._loads[replica] += _SEQUENCE_TOKENS + tokens
        return replica

    def see(self, outputs: Iterable[EngineOutput]) -> None:
        for output in outputs:
            if output.finish_reason is not None:
                self.release(output.id)
            elif output.first is not None and output.id in self._open:
                replica, tokens = self._open[output.id]
                self._open[output.id] = replica, 0
                self._loads[replica] -= tokens

    def release(self, sequence: int) -> int | None:
        """Returns its replica, unless it had ended already."""
        if sequence not in self._open:
            return None
        replica, tokens = self._open.pop(sequence)
        self._loads[replica] -= _SEQUENCE_TOKENS + tokens
        return replica

    def reset_prefix_cache(self) -> None:
        for cached in self._cached:
            cached.clear()
