"""The block types that stay packed. Each reader takes uint8 [outputs, blocks, a block's bytes]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm.api import (
    CheckpointError,
    ModelConfig,
    QuantizationMethod,
    QuantScheme,
    StoredModule,
    StoredWeight,
    pack_bits,
    unpack_bits,
)

# Beside a packed matrix: for each equal run of its inputs, the place of that run in the file.
RUNS = "runs"
_CHUNK = 2**22  # Weights that are converted at a time.
_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

Parts = tuple[Tensor, Tensor, Tensor | None]  # Values from 0 up, scales, and the weight for a 0.


def _half(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int, up: int = 0) -> Tensor:
    """From each `run` bytes, the lowest field of every one, then the next, and so on.

    Each is moved `up` bits. Processors shift words much faster than bytes.
    """
    word = torch.int64 if run % 8 == 0 else torch.uint8
    words = data.clone(memory_format=torch.contiguous_format).view(word)
    mask = int.from_bytes(bytes([2**bits - 1 << up] * word.itemsize))
    shifted = (words >> x - up if x >= up else words << up - x for x in range(0, 8, bits))
    fields = [each.bitwise_and_(mask).unflatten(2, (-1, run // word.itemsize)) for each in shifted]
    return torch.stack(fields, 3).flatten(2).view(torch.uint8)


def _q8_0(blocks: Tensor) -> Parts:
    return blocks[..., 2:] ^ 128, _half(blocks[..., :2]), None


def _q4_0(blocks: Tensor) -> Parts:
    return _fields(blocks[..., -16:], 4, 16), _half(blocks[..., :2]), None


def _q5_0(blocks: Tensor) -> Parts:
    values, scales, _ = _q4_0(blocks)
    return values | unpack_bits(blocks[..., -20:-16], 1) * 16, scales, None


def _q4_1(blocks: Tensor) -> Parts:
    return *_q4_0(blocks)[:2], _half(blocks[..., 2:4])


def _q5_1(blocks: Tensor) -> Parts:
    return *_q5_0(blocks)[:2], _half(blocks[..., 2:4])


def _q2_k(blocks: Tensor) -> Parts:
    step, unit = _half(blocks[..., 80:]).chunk(2, dim=2)
    scales, minimums = _fields(blocks[..., :16], 4, 16).chunk(2, dim=2)
    return _fields(blocks[..., 16:80], 2, 32), scales * step, minimums * -unit


def _q3_k(blocks: Tensor) -> Parts:
    values = _fields(blocks[..., 32:96], 2, 32) | _fields(blocks[..., :32], 1, 32, up=2)
    scales = _fields(blocks[..., 96:104], 4, 8) | _fields(blocks[..., 104:108], 2, 4, up=4)
    return values, (scales - 32.0) * _half(blocks[..., 108:]), None


def _q4_k(blocks: Tensor) -> Parts:
    # Eight groups have a 6-bit scale and minimum. The last four's are split among the bytes.
    first, last = blocks[..., 4:12], _fields(blocks[..., 12:16], 4, 4)
    numbers = torch.cat([(first & 63)[..., None, :], (last | first >> 6 << 4)[..., None, :]], 2)
    scales, minimums = (each.flatten(2) for each in numbers.chunk(2, dim=3))
    step, unit = _half(blocks[..., :4]).chunk(2, dim=2)
    return _fields(blocks[..., -128:], 4, 32), scales * step, minimums * -unit


def _q5_k(blocks: Tensor) -> Parts:
    values, scales, lowest = _q4_k(blocks)
    return values | _fields(blocks[..., 16:48], 1, 32, up=4), scales, lowest


def _q6_k(blocks: Tensor) -> Parts:
    values = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32, up=4)
    return values, blocks[..., 192:208].view(torch.int8) * _half(blocks[..., 208:]), None


def _iq4_xs(blocks: Tensor) -> Parts:
    scales = _fields(blocks[..., 4:8], 4, 1) | _fields(blocks[..., 2:4], 2, 1, up=4)
    return _fields(blocks[..., 8:], 4, 16), (scales - 32.0) * _half(blocks[..., :2]), None


def _mxfp4(blocks: Tensor) -> Parts:
    return _fields(blocks[..., 1:], 4, 16), torch.exp2(blocks[..., :1] - 127.0), None


class BlockType(NamedTuple):
    weights: int
    bytes: int
    scheme: QuantScheme
    read: Callable[[Tensor], Parts]

    def convert(self, rows: Tensor, runs: Tensor | None = None) -> dict[str, Tensor]:
        inputs = rows.shape[1] // self.bytes * self.weights
        chunks = [self._convert_rows(chunk) for chunk in rows.split(max(1, _CHUNK // inputs))]
        tensors = {kind: torch.cat([chunk[kind] for chunk in chunks]) for kind in chunks[0]}
        for kind, tensor in tensors.items():
            if runs is not None and tensor.ndim == 2:
                tensors[kind] = tensor.unflatten(1, (len(runs), -1))[:, runs].flatten(1)
        return tensors

    def _convert_rows(self, rows: Tensor) -> dict[str, Tensor]:
        values, scales, lowest = self.read(rows.unflatten(1, (-1, self.bytes)))
        bits = self.scheme.bits
        tensors = {
            "weight": pack_bits(values.flatten(1), bits),
        }
        tensors |= self.scheme.scale_tensors(scales.flatten(1))
        if lowest is not None:
            tensors["offsets"] = (lowest + 2 ** (bits - 1) * scales).flatten(1).half()
        return tensors


_IQ4 = QuantScheme(element="lookup", bits=4, group=32, levels=_IQ4_LEVELS)
PACKED = {
    "Q8_0": BlockType(32, 34, QuantScheme(bits=8, group=32), _q8_0),
    "Q4_0": BlockType(32, 18, QuantScheme(bits=4, group=32), _q4_0),
    "Q4_1": BlockType(32, 20, QuantScheme(bits=4, group=32, offsets=True), _q4_1),
    "Q5_0": BlockType(32, 22, QuantScheme(bits=5, group=32), _q5_0),
    "Q5_1": BlockType(32, 24, QuantScheme(bits=5, group=32, offsets=True), _q5_1),
    "Q2_K": BlockType(256, 84, QuantScheme(bits=2, group=16, offsets=True), _q2_k),
    "Q3_K": BlockType(256, 110, QuantScheme(bits=3, group=16), _q3_k),
    "Q4_K": BlockType(256, 144, QuantScheme(bits=4, group=32, offsets=True), _q4_k),
    "Q5_K": BlockType(256, 176, QuantScheme(bits=5, group=32, offsets=True), _q5_k),
    "Q6_K": BlockType(256, 210, QuantScheme(bits=6, group=16), _q6_k),
    "IQ4_NL": BlockType(32, 18, _IQ4, _q4_0),
    "IQ4_XS": BlockType(256, 136, _IQ4, _iq4_xs),
    "MXFP4": BlockType(32, 17, QuantScheme(element="fp4", bits=4, group=32), _mxfp4),
}


class Gguf(QuantizationMethod):
    """The loader offers a packed matrix as bytes, named for its type instead of "weight"."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.load_format != "gguf":
            raise CheckpointError(
                f"quantization='gguf' takes a .gguf file, and {config.model!r} is not one. To "
                "quantize a model as it loads, use 'fp8', 'int8' or 'int4'."
            )

    def weight(self, module: StoredModule) -> StoredWeight | None:
        tensors = module.tensors or {}
        if (name := next(filter(PACKED.__contains__, tensors), None)) is None:
            return None
        kind = PACKED[name]
        shapes: dict[str, tuple[int, ...]] = {RUNS: tensors[RUNS].shape} if RUNS in tensors else {}
        shapes[name] = module.outputs, module.inputs // kind.weights * kind.bytes
        return StoredWeight(kind.scheme, shapes, lambda x: kind.convert(x[name], x.get(RUNS)))
