"""Copies blocks between the device and host memory, beside the engine's steps."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, cycle
from typing import Any

import torch
from torch import Tensor

from vllm_distributed.connectors.host import Entry, HostCache

_STAGING_BYTES = 2**27
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def steps_so_far(device: torch.device) -> Any:
    """In the engine's thread: an event for a `Copier` to wait for. A CPU's steps have all ended."""
    return None if device.type == "cpu" else torch.accelerator.current_stream().record_event()


class Copier:
    """A block lies in a piece for each layer on the device, and in one on the host.

    The device joins or parts the pieces in a staging buffer, so that the bus sees few, large
    copies. With two lanes, one copies while the other does that. Each has a stream of its own.
    """

    def __init__(self, device: torch.device, largest_block: int, lanes: int) -> None:
        self._device, self._lock = device, threading.Lock()
        on_host = device.type == "cpu"
        size = max(largest_block, _STAGING_BYTES >> 5 if on_host else _STAGING_BYTES)
        self._lanes = [
            (
                torch.empty(size, dtype=torch.uint8, device=device),
                None if on_host else torch.Stream(device, priority=-1),
            )
            for _ in range(1 if on_host else lanes)
        ]

    def copy(
        self,
        groups: Sequence[Sequence[Tensor]],
        host: HostCache,
        pairs: Sequence[tuple[Entry, int]],
        *,
        after: Any,
        to_device: bool,
    ) -> None:
        """Between each entry and its block. It waits for the end, so it is for another thread."""
        if not pairs:
            return
        if after is not None:
            torch.accelerator.set_device_index(self._device.index)
            after.synchronize()
        with self._lock, torch.inference_mode():
            held = []  # Another stream reads the indices, so their memory can't be reused yet.
            for group, tensors in enumerate(groups):
                if tensors and (own := [pair for pair in pairs if pair[0].key[0] == group]):
                    held.append(self._copy_group(tensors, host, own, to_device))
            for _, stream in self._lanes:
                if stream is not None:
                    stream.synchronize()

    def _copy_group(
        self,
        tensors: Sequence[Tensor],
        host: HostCache,
        pairs: list[tuple[Entry, int]],
        to_device: bool,
    ) -> Tensor:
        pairs.sort(key=lambda pair: pair[0].pages[0])
        row = len(pairs[0][0].pages) * host.page
        word = _WORDS[math.gcd(8, row, *(tensor.shape[1] for tensor in tensors))]
        layers = [tensor.view(word) for tensor in tensors]
        ends = list(accumulate(layer.shape[1] for layer in layers))
        with _on(self._lanes[0][1]):
            blocks = torch.tensor([block for _, block in pairs], device=self._device)
        per_chunk = len(self._lanes[0][0]) // row
        for start, (staging, stream) in zip(range(0, len(pairs), per_chunk), cycle(self._lanes)):
            entries = [entry for entry, _ in pairs[start : start + per_chunk]]
            indices, staged = blocks[start : start + per_chunk], staging[: len(entries) * row]
            rows = staged.view(word).view(len(entries), -1)
            pieces = zip(layers, rows.tensor_split(ends, dim=1), strict=False)
            with _on(stream):
                if to_device:
                    for near, far in _alongside(staged, host.runs(entries)):
                        near.copy_(far, non_blocking=True)
                    for layer, piece in pieces:
                        layer.index_copy_(0, indices, piece)
                else:
                    for layer, piece in pieces:
                        torch.index_select(layer, 0, indices, out=piece)
                    for near, far in _alongside(staged, host.runs(entries)):
                        far.copy_(near, non_blocking=True)
        return blocks


@contextmanager
def _on(stream: torch.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _alongside(staged: Tensor, runs: Iterator[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    at = 0
    for run in runs:
        yield staged[at : (at := at + len(run))], run
