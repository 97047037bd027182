"""The 4-bit floats (e2m1) of MXFP4 and NVFP4, and their scales."""

import torch
from torch import Tensor

FP4_MAX = 6.0
_SIZES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # By a code's low bits. Its high bit is the sign.


def round_fp4(x: Tensor) -> Tensor:
    """The nearest values. A tie goes to the even code."""
    x = x.clamp(-FP4_MAX, FP4_MAX)
    step = _power_below(x.abs().clamp_(min=1)) / 2
    return x.div_(step).round_().mul_(step)


def encode_fp4(x: Tensor) -> Tensor:
    """The uint8 codes of the nearest values."""
    bits = (round_fp4(x).half() * 2.0**-14).view(torch.int16)  # Its subnormals are now ours.
    return (bits >> 9 & 7 | bits >> 12 & 8).to(torch.uint8)


def decode_fp4(codes: Tensor) -> Tensor:
    values = torch.tensor([*_SIZES, *(-size for size in _SIZES)], device=codes.device)
    return values[codes.int()]


def mx_scales(largest: Tensor) -> Tensor:
    """MXFP4's powers of two, for groups of float32 with these largest sizes. 7 rounds up to 8."""
    return _power_below((largest.view(torch.int32) + 2**21).view(torch.float32)) / 4


def encode_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """From float32 [outputs, groups], none negative, to e5m3 bytes and a factor for each output.

    e5m3 is a float16 with no sign and three bits of mantissa. It holds e4m3 exactly, and powers of
    two down to 2 ** -32 of the output's largest.
    """
    factors = _power_below(scales.amax(1)).clamp_(min=2.0**-100) * 2.0**-15
    bits = (scales / factors[:, None]).clamp_(max=1.875 * 2**15).half().view(torch.int16)
    return (bits + 64 >> 7).to(torch.uint8), factors


def decode_scales(scales: Tensor, factors: Tensor) -> Tensor:
    return (scales.to(torch.int16) << 7).view(torch.float16).float() * factors[:, None]


def _power_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)
