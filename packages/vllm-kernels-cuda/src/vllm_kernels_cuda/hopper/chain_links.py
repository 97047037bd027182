"""What one launch of `chain.cu` is to do, and how its kernel is told."""

import struct
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from vllm_kernels_cuda.hopper.kernel import GraphNode, sliced_map

MAILBOX = 2**16  # In 16-bit words.
UNIT = 8  # Rows of the weights that stay together.
LINK = struct.Struct("19q10i2hf")
_IN_FLIGHT = 2  # In full stages. More would delay the workers' own loads.
ACTIVATIONS = "", "silu", "relu", "gelu", "gelu_tanh", "relu2", "clamped_swiglu", "limited_swiglu"


class Matrix(NamedTuple):
    """A linear layer's weights, or all experts' end to end, laid out as Triton's kernels want.

    Integers of 4 bits come in groups of 128, and FP4 in groups of 32.
    """

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None = None  # [rows, groups], or a row for each block of `2 ** scale_shift`.
    offsets: Tensor | None = None
    scale_shift: int = 0
    row_scales: Tensor | None = None  # Of FP4.


class Role(IntEnum):
    DENSE = 0
    ROUTER = 1
    EXPERTS_UP = 2
    EXPERTS_DOWN = 3


class Scaling(IntEnum):
    """Which of a link's results its `factor` multiplies."""

    NONE = 0
    SUM = 1
    NORMED = 2
    OUT_BY_SIGMOID = 3


class Choice(NamedTuple):
    """A router's constants, and its results."""

    bias: Tensor | None = None
    logit_bias: Tensor | None = None
    scales: Tensor | None = None
    ids: Tensor | None = None
    topk_weights: Tensor | None = None


@dataclass
class Link:
    """As the kernel's struct of this name."""

    x: Tensor
    residual: Tensor | None = None
    gamma: Tensor | None = None
    eps: float = 0
    sum: Tensor | None = None
    normed: Tensor | None = None
    matrix: Matrix | None = None
    activation: str = ""
    gated: bool = False
    out: Tensor | None = None
    scaling: Scaling = Scaling.NONE
    factor: Tensor | None = None
    scaled: Tensor | None = None
    role: Role = Role.DENSE
    inner: int = 0

    @property
    def is_fp4(self) -> bool:
        return bool(self.matrix and self.matrix.row_scales is not None)

    @property
    def places(self) -> int:
        """The experts whose results it adds up. Each pass over the outputs takes two."""
        return self.x.numel() // self.inner if self.role is Role.EXPERTS_DOWN else 1

    @property
    def rows(self) -> int:
        """Of the weights, in a pass."""
        units = 2 if self.gated or self.role is Role.EXPERTS_DOWN else 1
        return 0 if self.out is None else self.out.numel() * units

    @property
    def x_bytes(self) -> int:
        """Of shared memory. FP4's inputs fill whole slices of the weights."""
        if self.matrix and self.is_fp4:
            return self.places * cdiv(self.matrix.weight[0].nbytes, 128) * 512
        return self.x.nbytes * (1 if self.gamma is None else 2)

    @property
    def in_flight(self) -> int:
        """Stages. A row's last may be far from full."""
        row_bytes = self.matrix.weight[0].nbytes if self.matrix else 1024
        return cdiv(_IN_FLIGHT * 1024 * cdiv(row_bytes, 1024), row_bytes)

    def results(self) -> list[Tensor]:
        vectors = self.sum, self.normed, self.out, self.scaled
        return [each for each in vectors if each is not None]

    def leaves_input_of(self, later: "Link") -> bool:
        """In shared memory, where FP4's lies in an order of its own."""
        held = self.x if self.normed is None else self.normed
        return later.x is held and not (self.is_fp4 or later.is_fp4)

    def weights_map(self) -> bytes:
        return sliced_map(self.matrix.weight, UNIT, box_slices=8) if self.matrix else bytes(128)

    def packed(self, mail: dict[int, int], stages: int, resident: bool) -> bytes:
        def address(tensor: Tensor | None) -> int:
            return 0 if tensor is None else tensor.data_ptr()

        vectors = self.x, self.residual, self.sum, self.normed, self.out, self.factor, self.scaled
        words = [word for each in map(address, vectors) for word in (each, mail.get(each, -1))]
        inputs, sizes, pointers = self.x.numel(), [0, 16, 0, 0, 0, 0], [0, 0, 0, 0]
        if self.matrix and self.out is not None:
            weight, bias, scales, offsets, shift, row_scales = self.matrix
            is_fp4 = self.is_fp4
            pointers = [*map(address, (bias, scales, scales if is_fp4 else offsets, row_scales))]
            sizes = [
                self.out.numel(),
                4 if is_fp4 else 8 * weight[0].nbytes * self.places // inputs,
                self.gated,
                ACTIVATIONS.index(self.activation),
                0 if scales is None else scales.shape[-1] * scales.itemsize // 4,
                shift,
            ]
        sizes += self.role, self.inner, self.scaling, min(self.in_flight, stages), resident
        return LINK.pack(*words, address(self.gamma), *pointers, inputs, *sizes, self.eps)


@dataclass
class Launch:
    """It keeps its links' tensors alive, so that none of them takes another's memory."""

    links: list[Link] = field(default_factory=list)
    mail: dict[int, int] = field(default_factory=dict)  # By a result's address.
    mailed: int = 0
    node: GraphNode | None = None
    choice: Choice = field(default_factory=Choice)

    def packed(self, stages: int) -> bytes:
        resident = [False, *(first.leaves_input_of(then) for first, then in pairwise(self.links))]
        pairs = zip(self.links, resident, strict=True)
        return b"".join(link.packed(self.mail, stages, flag) for link, flag in pairs)

    def place_for_experts(self, x: Tensor) -> int:
        """Before the first link that waits for the outputs of one after the router.

        The experts' weights then stream in meanwhile, as between a shared expert's two matmuls.
        """
        source, links = self.source(x), self.links
        needed = (
            i
            for i, link in enumerate(links)
            if link.role is Role.ROUTER or any(each is source for each in link.results())
        )
        start = max(needed) + 1
        waiting = (
            i for i in range(start, len(links)) if any(y.out is links[i].x for y in links[start:i])
        )
        return next(waiting, len(links))

    def source(self, x: Tensor) -> Tensor | None:
        """The result of this launch that `x` is all or a part of."""
        results = (each for link in self.links for each in link.results())
        return next((y for y in results if y.data_ptr() == x.untyped_storage().data_ptr()), None)

    def connect(self, *inputs: Tensor | None) -> bool:
        """Have those that start a result of this launch sent by mail. False if one can't be."""
        for x in inputs:
            if x is None or x.data_ptr() in self.mail or (result := self.source(x)) is None:
                continue
            if x.data_ptr() != result.data_ptr() or self.mailed + result.nbytes // 2 > MAILBOX:
                return False
            self.mail[x.data_ptr()] = self.mailed
            self.mailed += result.nbytes // 2
        return True
