"""Fuses one token's norms and GEMVs into launches of `chain.cu`, as a CUDA graph is captured.

A *chain* is one launch of that persistent megakernel, and a *link* is a norm, a GEMV or both.
An op adds itself to the graph's last kernel if that is a chain, and else starts one. So whatever
else a model runs in between keeps its place in the order.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm.api import ExpertsOp, Routing
from vllm_kernels_cuda.hopper.chain_links import (
    ACTIVATIONS,
    LINK,
    MAILBOX,
    UNIT,
    Choice,
    Launch,
    Link,
    Matrix,
    Role,
    Scaling,
)
from vllm_kernels_cuda.hopper.kernel import BLOCK_BYTES, Kernel, kernel, last_node

_MAX_INPUTS, _MAX_NORM = 32768, 16384
_MAX_ROWS = 512  # Of the weights, for a block.
_MAX_EXPERTS, _MAX_TOP_K = 512, 16
_STAGE_BYTES, _MAX_STAGES = 17 * 1024, 12
# Over half of an SM's shared memory, so that it gets one block, with room for attention beside it.
_SHARED_BYTES = 113 * 1024 + 256
_PREFETCH_SHARE = 0.75  # Of the memory's peak speed.


class Chains:
    """What one engine's layers share."""

    def __init__(self, device: torch.device) -> None:
        card = torch.cuda.get_device_properties(device)
        self._sms = card.multi_processor_count
        cycles_per_byte = card.clock_rate / (card.memory_clock_rate * card.memory_bus_width / 4)
        self._pace = int(16 * 1024 * self._sms * cycles_per_byte / _PREFETCH_SHARE)
        self._mailboxes = torch.full((2, MAILBOX), -1, dtype=torch.int16, device=device)
        self._launches = torch.zeros(self._sms, dtype=torch.int32, device=device)
        self._open: Launch | None = None
        self._input_sizes: set[int] = set()
        self._routing: Routing | None = None  # What the kernel is compiled for.
        self._fp4 = False

    def admit(
        self, inputs: int, rows: int, activation: str, gated: bool, bits: int, dtype: torch.dtype
    ) -> bool:
        """Whether a linear layer can be a link. If so, the kernel starts to compile."""
        whole = inputs * bits % 1024 == 0 and rows % (UNIT * (1 + gated)) == 0
        fits = inputs <= _MAX_INPUTS and self._rows_of_a_block(rows) <= _MAX_ROWS
        if admitted := whole and fits and activation in ACTIVATIONS:
            self._input_sizes.add(inputs)
            self._kernel(dtype)
        return admitted

    def admit_router(self, size: int, routing: Routing, dtype: torch.dtype) -> bool:
        """All of an engine's that are links must choose alike."""
        small = routing.experts <= _MAX_EXPERTS and routing.top_k <= _MAX_TOP_K
        if not (small and routing.top_groups >= routing.groups):
            return False
        self._routing = self._routing or routing
        return routing == self._routing and self.admit(size, routing.experts, "", False, 16, dtype)

    def admit_experts(self, op: ExpertsOp, bits: int) -> bool:
        """Their weights have 16 bits, or are FP8 or FP4."""
        size, inner, activation = op.down.out_features, op.down.in_features, op.gate_up.activation
        wide = op.top_k * inner
        rows = self._rows_of_a_block(wide * (1 + activation.gated))
        rows = max(rows, next_power_of_2(op.top_k) * self._rows_of_a_block(size))
        step = 64 if bits == 4 else 1024 // bits
        whole = size % step == inner % step == 0 and activation.name in ACTIVATIONS
        if admitted := whole and rows <= _MAX_ROWS and max(size, wide) <= _MAX_INPUTS:
            self._fp4 |= bits == 4
            self._kernel(op.down.dtype)
        return admitted

    def takes(self, x: Tensor) -> bool:
        """Whether `x` is one token, of a size that a layer takes, in a graph being captured."""
        if x.numel() != x.shape[-1] or x.numel() not in self._input_sizes:
            return False
        self._kernel(x.dtype).load()  # In the run before the capture.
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
        self._emit_node(self._add(Link(x, residual, gamma, eps, total, normed), self._current()))
        return normed, total

    def linear(self, x: Tensor, matrix: Matrix, activation: str, gated: bool) -> Tensor:
        outputs = len(matrix.weight) // (1 + gated)
        out = x.new_empty(*x.shape[:-1], max(outputs, UNIT))
        work = {"matrix": matrix, "activation": activation, "gated": gated, "out": out}
        self._emit_node(self._multiply(x, self._current(), **work))
        return out if outputs >= UNIT else out[..., :outputs]

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor | None:
        """As a part of the link that has just made `x`, if an earlier one made the `gate`."""
        if not (self._routing and self.takes(x) and (launch := self._current())):
            return None
        link = launch.links[-1]
        if link.out is not x or link.scaling or not launch.connect(gate):
            return None
        if gate.data_ptr() not in launch.mail or gate.data_ptr() == x.data_ptr():
            return None
        return self._scale(launch, link, x, Scaling.OUT_BY_SIGMOID, gate)

    def scale(self, x: Tensor, factor: Tensor) -> Tensor | None:
        """As a part of the norm that made `x`, if the chain didn't make the `factor` too."""
        if not (self.takes(x) and factor.dtype == x.dtype and (launch := self._current())):
            return None
        link = next((each for each in launch.links if each.sum is x or each.normed is x), None)
        if not link or link.scaling or launch.source(factor) is not None:
            return None
        return self._scale(
            launch, link, x, Scaling.SUM if link.sum is x else Scaling.NORMED, factor
        )

    def route(self, x: Tensor, weight: Tensor, choice: Choice) -> None:
        launch, logits = self._current(), x.new_empty(len(weight), dtype=torch.float32)
        if launch and (launch.choice.ids is not None or not self._has_room(launch, 3, logits)):
            launch = None
        launch = self._multiply(x, launch, matrix=Matrix(weight, None), out=logits)
        launch.links[-1].role, launch.choice = Role.ROUTER, choice
        launch.connect(logits)
        self._emit_node(launch)

    def experts(
        self,
        op: ExpertsOp,
        x: Tensor,
        choice: tuple[Tensor, Tensor],
        matrices: tuple[Matrix, Matrix],
        addend: Tensor | None,
    ) -> Tensor | None:
        """None unless the open chain has the router that made the `choice` of ids and weights."""
        usable = self.takes(x) and (addend is None or self.takes(addend))
        if not (usable and (launch := self._current())):
            return None
        if choice[0] is not launch.choice.ids or choice[1] is not launch.choice.topk_weights:
            return None
        width, activation = op.down.in_features, op.gate_up.activation
        inner, out = x.new_empty(op.top_k * width), torch.empty_like(x)
        if not (launch.connect(x, addend) and self._has_room(launch, 2, inner)):
            return None
        up = Link(x, matrix=matrices[0], out=inner, role=Role.EXPERTS_UP, inner=width)
        up.activation, up.gated = activation.name, activation.gated
        down = Link(inner, addend, matrix=matrices[1], out=out, role=Role.EXPERTS_DOWN, inner=width)
        launch.links.insert(launch.place_for_experts(x), up)
        launch.links.append(down)
        launch.connect(inner)
        self._emit_node(launch)
        return out

    def _kernel(self, dtype: torch.dtype) -> Kernel:
        return chain_kernel(dtype, self._routing, self._fp4)

    def _current(self) -> Launch | None:
        return self._open if self._open and self._open.node == last_node() else None

    def _has_room(self, launch: Launch, links: int, mail: Tensor | None = None) -> bool:
        words = 0 if mail is None else mail.nbytes // 2 + _MAX_NORM  # And the next link's input.
        fits = len(launch.links) + links <= _sizes(self._routing)[0]
        return fits and launch.mailed + words <= MAILBOX

    def _multiply(self, x: Tensor, launch: Launch | None, **work: Any) -> Launch:
        """In the link of the norm that made `x`, if that is the last."""
        if launch and (link := launch.links[-1]).normed is x and not link.matrix:
            launch.links[-1] = replace(link, **work)
            return launch
        return self._add(Link(x, **work), launch)

    def _add(self, link: Link, launch: Launch | None) -> Launch:
        if not (launch and self._has_room(launch, 1) and launch.connect(link.x, link.residual)):
            launch = self._open = Launch()
        launch.links.append(link)
        return launch

    def _scale(self, launch: Launch, link: Link, x: Tensor, how: Scaling, factor: Tensor) -> Tensor:
        link.scaling, link.factor, link.scaled = how, factor, torch.empty_like(x)
        self._emit_node(launch)
        return link.scaled

    def _rows_of_a_block(self, rows: int) -> int:
        return cdiv(rows, 2 * UNIT * self._sms) * 2 * UNIT

    def _emit_node(self, launch: Launch) -> None:
        links, (max_links, threads) = launch.links, _sizes(self._routing)
        chain = self._kernel(links[0].x.dtype)
        x_bytes = max(link.x_bytes for link in links)
        rows = max(cdiv(link.places, 2) * self._rows_of_a_block(link.rows) for link in links)
        reserved = 1024 + x_bytes + 32 * rows
        shared = _SHARED_BYTES - chain.static_bytes
        if shared - reserved < 4 * _STAGE_BYTES:
            shared = BLOCK_BYTES - chain.static_bytes
        stages = min((shared - reserved) // _STAGE_BYTES, _MAX_STAGES)
        maps = b"".join(link.weights_map() for link in links)
        packed = launch.packed(stages)
        router = next((i for i, link in enumerate(links) if link.role is Role.ROUTER), 0)
        chain.launch(
            (self._sms, 1, 1),
            threads=threads,
            shared=shared,
            maps=[maps.ljust(128 * max_links, b"\0"), packed.ljust(LINK.size * max_links, b"\0")],
            tensors=[self._mailboxes, self._launches, *launch.choice],
            ints=[len(links), router, stages, x_bytes, self._pace],
            replaces=launch.node,
        )
        launch.node = launch.node or last_node()


def _sizes(routing: Routing | None) -> tuple[int, int]:
    """The most links, and the threads. A router takes a warp of its own."""
    return (13, 352) if routing else (6, 320)


@cache
def chain_kernel(dtype: torch.dtype, routing: Routing | None, fp4: bool) -> Kernel:
    max_links, threads = _sizes(routing)
    routing = routing or Routing(experts=0, top_k=1)
    return kernel(
        "chain",
        dtype,
        (),
        MAILBOX=MAILBOX,
        MAX_LINKS=max_links,
        MAX_INPUTS=_MAX_INPUTS,
        THREADS=threads,
        FP4=int(fp4),
        EXPERTS=routing.experts,
        TOP_K=routing.top_k,
        PLACES=next_power_of_2(routing.top_k),
        SIGMOID=int(routing.sigmoid),
        NORMALIZE=int(routing.normalize),
        ROUTED_SCALE=f"{float(routing.scale)!r}f",
    )
