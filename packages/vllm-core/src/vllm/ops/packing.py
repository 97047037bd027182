"""Small unsigned integers, packed along the last axis as a stream of bits, lowest first."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Eight values lie in a 64-bit word, whose lanes of this many bits are joined in pairs.
_LANES = 8, 16, 32
_WHOLE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # Eight values of these widths fill one.


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """From uint8 [..., n], n a multiple of 8, to uint8 [..., n * bits / 8]."""
    if bits == 8:
        return values
    words = values.clone(memory_format=torch.contiguous_format).view(torch.int64)
    for lane in _LANES:
        used = bits * lane // 8
        mask = _low_bits(used, every=2 * lane)
        upper = (words >> lane - used).bitwise_and_(mask << used)
        words.bitwise_and_(mask).bitwise_or_(upper)
    if bits in _WHOLE:
        return words.to(_WHOLE[bits]).view(torch.uint8)
    return words.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2).contiguous()


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_bits`."""
    if bits == 8:
        return packed
    padded = F.pad(packed.unflatten(-1, (-1, bits)), (0, 8 - bits))
    words = padded.flatten(-2).contiguous().view(torch.int64)
    for lane in reversed(_LANES):
        used = bits * lane // 8
        mask = _low_bits(used, every=2 * lane)
        words = words & mask | (words >> used & mask) << lane
    return words.view(torch.uint8)


def _low_bits(count: int, every: int) -> int:
    return sum((1 << count) - 1 << start for start in range(0, 64, every))
