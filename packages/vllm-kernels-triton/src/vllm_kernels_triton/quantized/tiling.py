"""How a quantized matmul is tiled."""

from functools import cache
from itertools import product
from typing import NamedTuple

from triton import cdiv

from vllm_kernels_triton.quantized.layout import STEP, WeightFormat

# Each number of tokens is served as the next of these is.
SIZES = 16, 32, 64, 128, 192, 256, 384, 512, 768
_TILES = (64, 16), (128, 32), (128, 64), (128, 128), (256, 128)


class Tiling(NamedTuple):
    rows: int
    tokens: int
    splits: int  # Split-K.
    warps: int
    stages: int


def shaped(fmt: WeightFormat, rows: int, tokens: int, splits: int, shared_bytes: int) -> Tiling:
    """With as many stages as fit, if small tiles leave room for several programs on an SM."""
    # Fewer than 4 bits need as much room, to be unpacked.
    weight_bits = 16 if fmt.element == "codes" else max(fmt.bits, 4)
    stage = STEP * (rows * weight_bits // 8 + tokens * (1 if fmt.w8a8 else 2))
    stages = min(6, shared_bytes // _programs_per_sm(rows, tokens) // stage)
    stages = max(stages, min(3, shared_bytes // stage))
    if fmt.books > 1:  # A stage would hold each book's entries.
        stages = 1
    return Tiling(rows, tokens, splits, 8 if rows * tokens > 2**13 else 4, stages)


def _programs_per_sm(rows: int, tokens: int) -> int:
    """Programs on an SM. This also keeps a split matmul within the platform's workspace."""
    return min(4, max(1, 2**14 // (rows * tokens)))


@cache
def choose(
    fmt: WeightFormat, inputs: int, height: int, size: int, sms: int, shared_bytes: int
) -> Tiling:
    """The cheapest for `size` tokens, by an estimate in an SM's cycles."""
    steps, options = cdiv(inputs, STEP), {}
    for (rows, tokens), splits in product(_TILES, range(1, min(steps, 8) + 1)):
        tiling = shaped(fmt, rows, tokens, splits, shared_bytes)
        programs = cdiv(height, rows) * cdiv(size, tokens) * splits
        # A second set of sums, or looked-up entries, leave no registers for the largest tile.
        crowded = rows > 128 and (fmt.element == "codes" or (fmt.w8a8 and fmt.group))
        crowded |= splits > 1 and programs > sms * _programs_per_sm(rows, tokens)
        if crowded or (tiling.stages < 2 and fmt.books < 2) or tokens > size:
            continue
        work = rows * tokens / 64 if fmt.w8a8 else rows * (tokens / 32 + 2.2)
        loads = STEP * (rows * fmt.bits / 8 + tokens * (1 if fmt.w8a8 else 2)) / 26
        per_sm = cdiv(programs, sms) * cdiv(steps, splits)
        waiting = cdiv(programs, sms * _programs_per_sm(rows, tokens)) * cdiv(steps, splits) * 250
        merging = (splits > 1) * (2000 + splits * (300 + rows * tokens / 12))
        cycles = max(per_sm * work + waiting, per_sm * loads) + merging
        options[tiling] = tokens < size / 12, cycles  # Narrow tiles only if no other fits.
    return min(options, key=options.__getitem__)
