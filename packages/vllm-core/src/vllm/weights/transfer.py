"""Sending weights from a trainer to the engine's ranks, over a process group of their own."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vllm import checks

_ACCEPTED = "accepted"
_END, _ABORTED = -1, -2  # In place of the next tensor's bytes.
_REFUSAL_WAIT = timedelta(seconds=2)  # For a sender to tell, if there is one.


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def transfer_timeout() -> timedelta:
    seconds = checks.env_int("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", 300)
    return timedelta(seconds=seconds) if seconds else timedelta(days=1)


class Rendezvous:
    """Where a group's members meet. Rank 0 listens, at `host` alone."""

    def __init__(self, host: str, port: int, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:  # It sends nothing.
            probe.connect((host, port))
            self.own_address = probe.getsockname()[0]
        listener = None if rank else socket.create_server((host, port), family=family).detach()
        self.store: Any = dist.TCPStore(
            host,
            port,
            is_master=not rank,
            timeout=transfer_timeout(),
            wait_for_workers=False,
            master_listen_fd=listener,
        )

    def exchange(self, key: str, value: str) -> list[str]:
        self.store.set(f"{key}/{self.rank}", value)
        return [self.store.get(f"{key}/{rank}").decode() for rank in range(self.world_size)]


class TransferGroup:
    """It uses NCCL if each member has a device of its own, and else Gloo, by way of the host.

    No message is a pickle. All members must make theirs at once.
    """

    def __init__(self, rendezvous: Rendezvous, device: torch.device) -> None:
        self.group, self.rank, self.device = rendezvous, rendezvous.rank, device
        self._timeout, self._transfers = transfer_timeout(), 0
        members = rendezvous.store, self.rank, rendezvous.world_size
        devices = rendezvous.exchange("device", _nccl_identity(device))
        self._handle: Any
        if all(devices) and len(set(devices)) == len(devices):
            options: Any = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            if self.rank:  # By default, the trainer's failure would end the engine's process.
                os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
            self._handle, self._wire = dist.ProcessGroupNCCL(*members, options), device
        else:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=rendezvous.own_address)]
            options._timeout = self._timeout
            self._handle, self._wire = gloo(*members, options), torch.device("cpu")

    def broadcast(self, tensor: Tensor, src: int = 0, stream: object = None) -> None:
        """Overwrite `tensor` with that of rank `src`, in order with the current stream's work."""
        tensor = tensor.detach()
        if self.rank == src:
            room = tensor.to(self._wire).contiguous()
        elif tensor.device == self._wire and tensor.is_contiguous():
            room = tensor
        else:
            room = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._wire)
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = src, self._timeout
        self._handle.broadcast([room.view(-1).view(torch.uint8)], options).wait(self._timeout)
        if self.rank != src and room is not tensor:
            tensor.copy_(room)

    def send(self, tensors: Iterable[Tensor], given_up: Callable[[], bool] = bool) -> None:
        """For rank 0, while the others are told to `receive`. Raises if they `refuse`.

        `given_up` says that they won't be told after all.
        """
        store, turn = self.group.store, self._next_transfer()
        keys = [f"{turn}/{rank}" for rank in range(1, self.group.world_size)]
        deadline = time.monotonic() + self._timeout.total_seconds()
        store.set(turn, "")
        while not store.check(keys):
            if (given_up() or time.monotonic() > deadline) and not store.check(keys):
                store.delete_key(turn)
                self._transfers -= 1
                raise ConnectionError("The engine did not start to receive the weights.")
            time.sleep(0.001)
        for key in keys:
            if (verdict := store.get(key).decode()) != _ACCEPTED:
                raise ValueError(f"The engine refused the weights: {verdict}")
        try:
            for tensor in tensors:
                self._header(tensor.nbytes)
                self.broadcast(tensor)
        except Exception:
            with suppress(RuntimeError):
                self._header(_ABORTED)
            raise
        self._header(_END)

    def refuse(self, reason: str) -> None:
        store = self.group.store
        with suppress(RuntimeError):
            store.wait([f"transfer/{self._transfers + 1}"], _REFUSAL_WAIT)
            store.set(f"{self._next_transfer()}/{self.rank}", reason)

    def receive(
        self, specs: Mapping[str, TensorSpec], framed: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """From `send` if `framed`, and else from one `broadcast` for each tensor."""
        if framed:
            self.group.store.wait([turn := self._next_transfer()])
            self.group.store.set(f"{turn}/{self.rank}", _ACCEPTED)
        for name, (dtype, shape) in specs.items():
            if framed and (size := self._header()) != math.prod(shape) * dtype.itemsize:
                what = f"sent {size} bytes for" if size >= 0 else "stopped before"
                raise ConnectionError(f"The trainer {what} {name}, of the shape {shape}.")
            self.broadcast(tensor := torch.empty(shape, dtype=dtype, device=self._wire))
            yield name, tensor
        if framed and self._header() != _END:
            raise ConnectionError("The trainer did not end with the last tensor that it named.")

    def destroy(self) -> None:
        """Members that wait for this one get an error."""
        if self._handle is not None:
            self._handle.abort()
        self._handle = self.group.store = None

    def _next_transfer(self) -> str:
        self._transfers += 1
        return f"transfer/{self._transfers}"

    def _header(self, value: int = 0) -> int:
        self.broadcast(header := torch.tensor([value], device=self._wire))
        return int(header)


def _nccl_identity(device: torch.device) -> str:
    """Empty for a device that NCCL doesn't drive."""
    if dist.Backend.default_device_backend_map.get(device.type) != dist.Backend.NCCL:
        return ""
    return str(torch.get_device_module(device).get_device_properties(device).uuid)
