"""Times each tiling of a matmul, as it would run in a model."""

import logging
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vllm.api import QuantScheme
from vllm_kernels_cuda.hopper.matmul import MatmulSpec
from vllm_kernels_cuda.hopper.quantized import HopperQuantizedLinear
from vllm_kernels_cuda.hopper.table import Tilings
from vllm_kernels_cuda.hopper.tiling import Shape, Tiling, candidates, cost
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.norm import TritonNorm

logger = logging.getLogger(__name__)

_FRESH_BYTES = 200 * 2**20  # Of weights in one timing, so that none stays in the L2 cache.
_TRIED = 20  # For each number of tokens: the cheapest by estimate.


def tune(platform: CudaPlatform) -> str:
    """Save the best tilings for the matmuls that the platform's model uses."""
    table = platform.matmuls.table
    # PyTorch can't capture into a pool again once all of its graphs are gone.
    anchor = platform.capture(lambda: torch.ones(1, device=platform.device))
    trials: dict[Shape, Trial] = {}
    for matmul in platform.matmuls.in_use:
        kind = Trial if matmul.shape.packing.bits == 16 else QuantizedTrial
        trials[matmul.shape] = kind(platform, matmul)
    for shape, trial in trials.items():
        logger.info("Timing the matmul of %d inputs and %d rows.", shape.inputs, shape.rows)
        table.save(shape, trial.best())
    del anchor
    return f"Saved the tilings of {len(trials)} matmuls in {table.path}."


class Trial:
    """A chain of norms and matmuls of one shape, each on other weights."""

    def __init__(self, platform: CudaPlatform, matmul: MatmulSpec) -> None:
        self._platform, self._matmul = platform, matmul
        shape, activation, dtype = matmul
        self._random = partial(torch.randn, dtype=dtype, device=platform.device)
        self._x = self._random(shape.packing.sizes[-1], shape.inputs)
        self._gamma = self._random(shape.inputs)
        self._norm = TritonNorm(shape.inputs, 1e-5, False, dtype)
        self._activate = TritonActivation(activation, shape.gated, dtype)
        for op in self._norm, self._activate:
            op.setup(platform)
        self._weights = self._make_weights(min(max(3, _FRESH_BYTES // shape.weight_bytes), 24))
        self.options = {size: self._cheapest(size) for size in shape.packing.sizes}
        for options in self.options.values():
            for tiling in options:
                matmul.kernel(tiling)

    def _cheapest(self, size: int) -> list[Tiling]:
        problem = self._matmul.shape, size, self._platform.matmuls.sms
        return sorted(candidates(*problem), key=partial(cost, *problem))[:_TRIED]

    def _make_weights(self, copies: int) -> Sequence[Any]:
        shape = self._matmul.shape
        return self._random(copies, shape.rows, shape.inputs).mul_(0.02).unbind()

    def best(self) -> Tilings:
        tilings = {}
        for size, options in self.options.items():
            times = {tiling: self.time(size, tiling) for tiling in [None, *options]}
            tilings[size] = best = min(times, key=times.__getitem__)
            logger.debug(
                "%s, %d tokens: %s in %.1f us; cuBLAS takes %.1f.",
                self._matmul.shape,
                size,
                best,
                times[best],
                times[None],
            )
        return tilings

    def time(self, tokens: int, tiling: Tiling | None) -> float:
        """Microseconds for one norm and matmul."""

        def chain() -> Tensor:
            for weight in self._weights:
                out = self._multiply(
                    self._norm(self._x[:tokens], None, self._gamma)[0], weight, tiling
                )
            return out

        return _median_time(self._platform.capture(chain)) / len(self._weights)

    def _multiply(self, x: Tensor, weight: Any, tiling: Tiling | None) -> Tensor:
        if tiling is None:
            return self._activate(x @ weight.T) if self._matmul.activation else x @ weight.T
        return self._platform.matmuls.multiply(self._matmul, tiling, x, weight, None)


class QuantizedTrial(Trial):
    def _make_weights(self, copies: int) -> Sequence[Any]:
        shape, dtype = self._matmul.shape, self._matmul.dtype
        inputs, rows = shape.inputs, shape.rows
        bits, group, offsets = shape.packing
        scheme = QuantScheme(bits=bits, group=group, offsets=offsets)
        if bits == 8:
            scheme = QuantScheme(element="fp8", activations="fp8", group=group)
        self._op = HopperQuantizedLinear(inputs, rows, False, dtype, scheme)
        self._op.setup(self._platform)
        tensors = scheme.quantize(self._random(rows, inputs).mul_(0.02))
        stacks = (
            {kind: each[None].clone() for kind, each in tensors.items()} for _ in range(copies)
        )
        return list(map(self._op.pack, stacks))

    def _multiply(self, x: Tensor, weight: Any, tiling: Tiling | None) -> Tensor:
        return self._op.tiled(
            x, weight, self._activate if self._matmul.activation else None, tiling
        )


def _median_time(replay: Callable[[], Tensor]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
