"""How the kernels hold a quantized weight.

Integers lie in chunks of eight 16-bit words. A chunk of b-bit fields holds 128 / b inputs: input i
is field i // 8 of word i % 8. One shift and one mask of a 32-bit word then give two neighbouring
inputs, which is what a tensor core wants from a thread. Values of 3, 5 or 6 bits are cut in two,
and a row has all of its low parts and then its high ones. Rows are padded to whole steps.
Indices into a scheme's levels lie as 4-bit integers do, and stand for 8-bit ones.

FP4 has the same 32-bit words, but a step has its four chunks' first ones, then their second ones,
and so on: a thread's are 16 bytes in a row. Bits are ordered so that masks leave bfloat16 numbers.
From the highest, with s for a field's sign, e for its exponent and m for its mantissa:

    s0 s3 m3 s1 e3 e3 s2 e0 e0 m0 e1 e1 m1 e2 e2 m2
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.api import QuantScheme, pack_bits, unpack_bits
from vllm_kernels_triton.tuning import Tuning

STEP = 128  # Inputs that a matmul takes at a time.
PARTS = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 7: (8, 0), 8: (8, 0)}
_CHUNK = 2**26  # Weights that are rearranged at a time.


@dataclass(frozen=True)
class WeightFormat:
    """What a kernel is compiled for."""

    element: str  # "fields" or "e2m1" as above; "bytes" of int8 or e4m3; "e4m3 bits"; or "codes".
    bits: int
    low: int
    high: int
    group: int
    offsets: bool
    books: int
    ptx: bool
    w8a8: bool  # Activations are quantized to 8 bits too.
    levels: int = 0  # If fields are indices: sixteen bytes, from the lowest, each a level plus 128.

    @classmethod
    def from_scheme(cls, scheme: QuantScheme, tuning: Tuning) -> "WeightFormat":
        element = {"int": "fields", "fp8": "bytes" if tuning.fp8 else "e4m3 bits", "codes": "codes"}
        held = (element | {"fp4": "e2m1", "lookup": "fields"})[scheme.element]
        w8a8 = bool(scheme.activations) and scheme.group in (0, STEP) and not scheme.offsets
        w8a8 &= scheme.bits == 8 and held in ("fields", "bytes")
        low, high = PARTS[scheme.bits] if held == "fields" else (0, 0)
        return cls(
            element="bytes" if w8a8 else held,
            bits=8 if scheme.levels else scheme.bits,
            low=low,
            high=high,
            group=scheme.group,
            offsets=scheme.offsets,
            books=scheme.books,
            ptx=tuning.ptx,
            w8a8=w8a8,
            levels=int.from_bytes(bytes(level + 128 for level in scheme.levels), "little"),
        )


class Packed(NamedTuple):
    """Rows of all experts lie end to end. What a format lacks is stood in for by `scales`."""

    weight: Tensor
    scales: Tensor
    offsets: Tensor
    codebooks: Tensor
    tables: Tensor
    global_scales: Tensor


def repack(fmt: WeightFormat, tensors: dict[str, Tensor], inputs: int) -> Packed:
    """From a scheme's tensors, each stacked [experts, ...]."""
    padded = inputs + -inputs % STEP
    weight, scales = tensors["weight"].flatten(0, 1), tensors["scales"].flatten(0, 1)
    groups = -(-padded // fmt.group) if fmt.group else 1
    offsets = codebooks = tables = global_scales = scales = _pad(scales, groups)
    if fmt.offsets:
        offsets = _pad(tensors["offsets"].flatten(0, 1), groups)
    if fmt.element == "codes":
        experts, count = tensors["codebooks"].shape[:2]
        firsts = torch.arange(experts, dtype=torch.int32, device=weight.device)[:, None] * count
        codebooks, tables = tensors["codebooks"], (tensors["tables"] + firsts).flatten()
        weight = _pad(weight.flatten(1), padded // 8 * fmt.books)
    elif fmt.element == "fields":
        parts = weight.split(max(1, _CHUNK // padded))
        weight = torch.cat([_to_fields(fmt, part, padded) for part in parts])
    elif fmt.element == "e2m1":
        parts = weight.split(max(1, _CHUNK // padded))
        rows = [_to_e2m1(part, padded) for part in parts]
        weight = torch.cat([*rows, rows[0][:1]])[:-1]  # A kernel may read on past a row's end.
        offsets = codebooks = tables = scales = scales.view(torch.int32)
        global_scales = tensors["global_scales"].flatten() * 2**14  # As float16 leaves them short.
    elif weight.dtype == torch.uint8:
        weight = _pad((weight ^ 128).view(torch.int8), padded)
    else:
        data = _pad(weight.view(torch.uint8), padded)
        weight = data.view(weight.dtype) if fmt.element == "bytes" else data
    return Packed(weight, scales, offsets, codebooks, tables, global_scales)


def _to_fields(fmt: WeightFormat, rows: Tensor, padded: int) -> Tensor:
    values, parts = _pad(unpack_bits(rows, fmt.low if fmt.levels else fmt.bits), padded), []
    for bits, shift in (fmt.low, 0), (fmt.high, fmt.low):
        if bits:
            chunks = (values >> shift & 2**bits - 1).unflatten(1, (-1, 16 // bits, 8))
            parts.append(pack_bits(chunks.transpose(2, 3).flatten(1), bits))
    return torch.cat(parts, 1).view(torch.int32)


def _to_e2m1(rows: Tensor, padded: int) -> Tensor:
    *others, last = _pad(unpack_bits(rows, 4), padded).unflatten(1, (-1, 4, 8)).short().unbind(2)
    words = last >> 3 << 14 | (last & 1) << 13 | (last & 6) << 9
    for field, codes in enumerate(others):
        words |= codes >> 3 << 15 - 3 * field | (codes & 7) << 6 - 3 * field
    return words.view(torch.int32).unflatten(1, (-1, 4)).transpose(2, 3).flatten(1)


def _pad(rows: Tensor, width: int) -> Tensor:
    return F.pad(rows, (0, width - rows.shape[1])) if width > rows.shape[1] else rows.contiguous()
