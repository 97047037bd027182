"""Small all-reduces through PyTorch's symmetric memory, and all else through NCCL."""

import logging
import socket
import zlib
from typing import Any

import torch
import torch.distributed._symmetric_memory as symmetric
from cuda.bindings import driver
from torch import Tensor

from vllm.api import EngineConfig, Group
from vllm_kernels_cuda.nvrtc import checked

logger = logging.getLogger(__name__)

_MAX_BYTES = 8 << 20
# In one shot, each rank reads all of the others' values. In two, it adds up a part, and then reads
# the others' sums: less to read, and one more wait.
_ONE_SHOT_READS = 1 << 20
_TWO_SHOT_SIZES = 2, 4, 8
_VECTOR_BYTES = 16


class SymmetricGroup(Group):
    """PyTorch's kernels add in the order of the ranks, so all ranks get the same bits."""

    def __init__(self, handle: Any, device: torch.device, config: EngineConfig) -> None:
        super().__init__(handle, capturable=True)
        self._device = device
        self._buffer: Tensor | None = None
        # They take no float16, which is therefore summed as float32.
        exact = config.model_config.dtype == torch.bfloat16
        self._dtype = torch.bfloat16 if exact else torch.float32
        if config.parallel_config.disable_custom_all_reduce:
            refusal: str | None = "disable_custom_all_reduce is set"
        elif refusal := self._agreed(self._peer_refusal()) or self._set_up():
            logger.warning("Small all-reduces go through NCCL, as %s.", refusal)
        if refusal:
            self.refusals["symmetric memory"] = refusal
        else:
            self.description = f"symmetric memory and {self.description}"

    def all_reduce(self, x: Tensor) -> Tensor:
        size, buffer = x.numel() * self._dtype.itemsize, self._buffer
        one_shot = size * (self.size - 1) <= _ONE_SHOT_READS
        served = one_shot or (size <= _MAX_BYTES and self.size in _TWO_SHOT_SIZES)
        if buffer is None or not served or size % _VECTOR_BYTES:
            return super().all_reduce(x)
        room, name = buffer[: x.numel()].view(x.shape), self.handle.group_name
        ops = torch.ops.symm_mem
        if not one_shot:
            out = torch.empty_like(room)
            return ops.two_shot_all_reduce_out(room.copy_(x), "sum", name, out).to(x.dtype)
        if x.dtype == room.dtype and x.is_contiguous() and not x.storage_offset():
            return ops.one_shot_all_reduce_copy(room, x, "sum", name)
        return ops.one_shot_all_reduce(room.copy_(x), "sum", name).to(x.dtype)

    def _peer_refusal(self) -> str | None:
        own = [zlib.crc32(socket.gethostname().encode()), self._device.index]
        row = torch.tensor([own], device=self._device)
        machines, devices = self.all_gather(row, [2] * self.size).view(-1, 2).t().tolist()
        if len(set(machines)) > 1:
            return "the ranks are on several machines"
        # The kernels signal each other with atomic writes, which PCIe alone doesn't carry.
        kinds = driver.CUdevice_P2PAttribute
        needs = [
            kinds.CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED,
            kinds.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
        ]
        for peer in set(devices) - {own[1]}:
            pair = [checked(driver.cuDeviceGet(index)) for index in (own[1], peer)]
            if not all(checked(driver.cuDeviceGetP2PAttribute(need, *pair)) for need in needs):
                return f"GPUs {own[1]} and {peer} have no direct link, such as NVLink"
        return None

    def _set_up(self) -> str | None:
        """Each part needs every rank, so they go on only if none has failed."""
        for part in self._allocate, self._share, self._try_out:
            try:
                refusal = part()
            except RuntimeError as error:
                refusal = f"symmetric memory failed ({str(error).splitlines()[0]})"
            if refusal := self._agreed(refusal):
                self._buffer = None
                return refusal
        return None

    def _allocate(self) -> None:
        count = _MAX_BYTES // self._dtype.itemsize
        self._buffer = symmetric.empty(count, dtype=self._dtype, device=self._device)

    def _share(self) -> None:
        assert self._buffer is not None
        symmetric.rendezvous(self._buffer, self.handle)

    def _try_out(self) -> str | None:
        """Some drivers report peer access that doesn't work."""
        right = True
        for count in 1024, _MAX_BYTES // self._dtype.itemsize:
            ones = (torch.arange(count, device=self._device) % 3 - 1).to(self._dtype)
            total = self.all_reduce(ones * (self.rank + 1))
            right &= total.equal(ones * (self.size * (self.size + 1) // 2))
        return None if right else "a trial through symmetric memory gave a wrong sum"

    def _agreed(self, refusal: str | None) -> str | None:
        refusals = super().all_reduce(torch.tensor([int(bool(refusal))], device=self._device))
        return refusal or ("another rank can't use symmetric memory" if refusals.item() else None)
