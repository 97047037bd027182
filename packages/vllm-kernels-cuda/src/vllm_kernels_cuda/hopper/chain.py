"""Fuses one token's norms and GEMVs into launches of `chain.cu`, as a CUDA graph is captured.

A *chain* is one launch of that persistent megakernel, and a *link* is a norm, a GEMV or both.
An op adds itself to the graph's last kernel if that is a chain, and else starts one. So whatever
else a model runs in between keeps its place in the order.
"""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from vllm_kernels_cuda.hopper.kernel import (
    BLOCK_BYTES,
    GraphNode,
    Kernel,
    kernel,
    last_node,
    sliced_map,
)

_MAX_LINKS = 6
_MAX_INPUTS, _MAX_NORM = 32768, 16384
_MAILBOX = 2**16  # In elements.
_UNIT, _MAX_ROWS = 8, 512  # Of the weights, for a block.
_STAGE_BYTES, _MAX_STAGES = 17 * 1024, 12
# Over half of an SM's shared memory, so that it gets one block, with room for attention beside it.
_SHARED_BYTES = 111 * 1024
_STATIC_BYTES = 3072
_PREFETCH_SHARE = 0.75  # Of the memory's peak speed.
_LINK = struct.Struct("14q7if")
_ACTIVATIONS = "", "silu", "relu", "gelu", "gelu_tanh"


class Matrix(NamedTuple):
    """A linear layer's weights. 4 bits come in groups of 128, laid out as Triton's kernels want."""

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None = None  # [rows, groups], or a row for each block of `2 ** scale_shift`.
    offsets: Tensor | None = None
    scale_shift: int = 0


@dataclass
class _Link:
    x: Tensor
    residual: Tensor | None = None
    gamma: Tensor | None = None
    eps: float = 0
    sum: Tensor | None = None
    normed: Tensor | None = None
    matrix: Matrix | None = None
    activation: str = ""
    out: Tensor | None = None

    def results(self) -> list[Tensor]:
        return [each for each in (self.sum, self.normed, self.out) if each is not None]

    def weights_map(self) -> bytes:
        return sliced_map(self.matrix.weight, _UNIT, box_slices=8) if self.matrix else bytes(128)

    def packed(self, mail: dict[int, int]) -> bytes:
        """As `Link` in the kernel."""

        def address(tensor: Tensor | None) -> int:
            return 0 if tensor is None else tensor.data_ptr()

        vectors = map(address, (self.x, self.residual, self.sum, self.normed, self.out))
        words = [word for vector in vectors for word in (vector, mail.get(vector, -1))]
        inputs, sizes = self.x.numel(), [0, 16, 0, 0, 0, 0]
        pointers = [0, 0, 0]
        if self.matrix and self.out is not None:
            weight, bias, scales, offsets, shift = self.matrix
            pointers = [address(each) for each in (bias, scales, offsets)]
            sizes = [
                self.out.numel(),
                8 * weight[0].nbytes // inputs,
                len(weight) > self.out.numel(),
                _ACTIVATIONS.index(self.activation),
                0 if scales is None else scales.shape[-1] * scales.itemsize // 4,
                shift,
            ]
        values = *words, address(self.gamma), *pointers, inputs, *sizes, self.eps
        return _LINK.pack(*values)


@dataclass
class _Launch:
    """It keeps its links' tensors alive, so that none of them takes another's memory."""

    links: list[_Link]
    mail: dict[int, int] = field(default_factory=dict)  # By a result's address.
    mailed: int = 0
    node: GraphNode | None = None

    def connect(self, inputs: list[Tensor]) -> bool:
        """Have those that are results of this launch sent by mail. False if one can't be."""
        for x in inputs:
            for result in (each for link in self.links for each in link.results()):
                if x.untyped_storage().data_ptr() != result.data_ptr():
                    continue
                if x.numel() != result.numel() or self.mailed + x.numel() > _MAILBOX:
                    return False
                if x.data_ptr() not in self.mail:
                    self.mail[x.data_ptr()] = self.mailed
                    self.mailed += x.numel()
        return True


class Chains:
    """What one engine's layers share."""

    def __init__(self, device: torch.device) -> None:
        card = torch.cuda.get_device_properties(device)
        self._sms = card.multi_processor_count
        cycles_per_byte = card.clock_rate / (card.memory_clock_rate * card.memory_bus_width / 4)
        self._pace = int(16 * 1024 * self._sms * cycles_per_byte / _PREFETCH_SHARE)
        self._mailboxes = torch.full((2, _MAILBOX), -1, dtype=torch.int16, device=device)
        self._launches = torch.zeros(self._sms, dtype=torch.int32, device=device)
        self._open: _Launch | None = None
        self._input_sizes: set[int] = set()

    def admit(
        self, inputs: int, rows: int, activation: str, gated: bool, bits: int, dtype: torch.dtype
    ) -> bool:
        """Whether a linear layer can be a link. If so, the kernel starts to compile."""
        whole = inputs * bits % 1024 == 0 and rows % (_UNIT * (1 + gated)) == 0
        fits = inputs <= _MAX_INPUTS and self._rows_of_a_block(rows) <= _MAX_ROWS
        if admitted := whole and fits and activation in _ACTIVATIONS:
            self._input_sizes.add(inputs)
            _kernel(dtype)
        return admitted

    def takes(self, x: Tensor) -> bool:
        """Whether `x` is one token, of a size that a layer takes, in a graph being captured."""
        if x.numel() != x.shape[-1] or x.numel() not in self._input_sizes:
            return False
        _kernel(x.dtype).load()  # In the run before the capture.
        usable = x.is_contiguous() and x.data_ptr() % 16 == 0
        return usable and torch.cuda.is_current_stream_capturing()

    def norm(
        self, x: Tensor, residual: Tensor | None, gamma: Tensor, eps: float
    ) -> tuple[Tensor, Tensor] | None:
        if not (
            x.numel() <= _MAX_NORM and self.takes(x) and (residual is None or self.takes(residual))
        ):
            return None
        normed, total = torch.empty_like(x), torch.empty_like(x)
        self._add(_Link(x, residual, gamma, eps, total, normed), self._current())
        return normed, total

    def linear(self, x: Tensor, matrix: Matrix, activation: str, gated: bool) -> Tensor:
        out, launch = x.new_empty(*x.shape[:-1], len(matrix.weight) // (1 + gated)), self._current()
        if launch and (link := launch.links[-1]).normed is x and not link.matrix:
            link.matrix, link.activation, link.out = matrix, activation, out
            self._emit_node(launch)
        else:
            self._add(_Link(x, matrix=matrix, activation=activation, out=out), launch)
        return out

    def _current(self) -> _Launch | None:
        return self._open if self._open and self._open.node == last_node() else None

    def _add(self, link: _Link, launch: _Launch | None) -> None:
        inputs = [each for each in (link.x, link.residual) if each is not None]
        if not (launch and len(launch.links) < _MAX_LINKS and launch.connect(inputs)):
            launch = self._open = _Launch([])
        launch.links.append(link)
        self._emit_node(launch)

    def _rows_of_a_block(self, rows: int) -> int:
        return cdiv(rows, 2 * _UNIT * self._sms) * 2 * _UNIT

    def _emit_node(self, launch: _Launch) -> None:
        links = launch.links
        x_bytes = max(link.x.nbytes * (1 if link.gamma is None else 2) for link in links)
        rows = max(len(link.matrix.weight) if link.matrix else 0 for link in links)
        reserved = 1024 + x_bytes + 32 * self._rows_of_a_block(rows)
        shared = _SHARED_BYTES
        if shared - reserved < 4 * _STAGE_BYTES:
            shared = BLOCK_BYTES - _STATIC_BYTES
        stages = min((shared - reserved) // _STAGE_BYTES, _MAX_STAGES)
        maps = b"".join(link.weights_map() for link in links)
        packed = b"".join(link.packed(launch.mail) for link in links)
        _kernel(links[0].x.dtype).launch(
            (self._sms, 1, 1),
            threads=320,
            shared=shared,
            maps=[
                maps.ljust(128 * _MAX_LINKS, b"\0"),
                packed.ljust(_LINK.size * _MAX_LINKS, b"\0"),
            ],
            tensors=[self._mailboxes, self._launches],
            ints=[len(links), stages, x_bytes, self._pace],
            replaces=launch.node,
        )
        launch.node = launch.node or last_node()


def _kernel(dtype: torch.dtype) -> Kernel:
    sizes = {"MAX_LINKS": _MAX_LINKS, "MAX_INPUTS": _MAX_INPUTS}
    return kernel("chain", dtype, (), MAILBOX=_MAILBOX, **sizes)
