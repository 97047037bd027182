"""How a quantized weight lies in memory, whatever format it came from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops import fp4
from vllm.ops.packing import pack_bits, unpack_bits

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
VECTOR = 8  # Weights in a codebook's entry.

Tensors = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class QuantScheme:
    """A weight is `value * scales + offsets`, where these two hold a number for each group.

    `weight` is [outputs, ...], and its values depend on `element`:
      int    `bits` wide, as `pack_bits` leaves them, each less 2 ** (bits - 1).
      lookup 4-bit indices into `levels`, packed as integers are.
      fp8    e4m3.
      fp4    e2m1, packed as integers are. Its scales are bytes, as `scale_tensors` leaves them,
             and are multiplied by the output's entry in `global_scales`.
      codes  For each VECTOR inputs, `books` indices, one into each book of
             `codebooks[tables[output]]`. The values are the sum of those entries.
    """

    element: Literal["int", "lookup", "fp8", "fp4", "codes"] = "int"
    bits: int = 8
    group: int = 0  # Consecutive inputs that share a scale. It divides them; 0 is all of them.
    offsets: bool = False
    reordered: bool = False  # The weight's column i belongs to the input `order[i]`.
    # What each group of a token's inputs is rounded to. A kernel may keep more of their precision.
    activations: Literal["int8", "fp8", "mxfp4", "nvfp4"] | None = None
    static: bool = False  # They are scaled by `input_scale`, and else to fill the type's range.
    books: int = 0
    tables: int = 0  # Each of a merged layer's parts has codebooks of its own.
    levels: tuple[int, ...] = ()  # Sixteen, in ascending order, that each fit in an int8.

    SHARED = "order", "input_scale", "codebooks"  # The others have outputs along the first axis.

    @property
    def scale_dtype(self) -> torch.dtype:
        if self.element == "fp4":
            return torch.uint8
        return torch.float16 if self.element in ("int", "lookup") and self.group else torch.float32

    def tensors(
        self, inputs: int, outputs: int, dtype: torch.dtype
    ) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each tensor, in a model of `dtype`. `inputs` is a multiple of 8."""
        scales = (outputs, inputs // (self.group or inputs)), self.scale_dtype
        kinds: dict[str, tuple[tuple[int, ...], torch.dtype]] = {"scales": scales}
        if self.element == "codes":
            index = torch.uint8 if self.bits <= 8 else torch.int16  # Read as unsigned.
            kinds["weight"] = (outputs, inputs // VECTOR, self.books), index
            kinds["codebooks"] = (self.tables, self.books, 2**self.bits, VECTOR), dtype
            kinds["tables"] = (outputs,), torch.int32
        else:
            stored = FP8 if self.element == "fp8" else torch.uint8
            kinds["weight"] = (outputs, inputs * self.bits // 8), stored
        if self.element == "fp4":
            kinds["global_scales"] = (outputs,), torch.float32
        if self.offsets:
            kinds["offsets"] = scales
        if self.reordered:
            kinds["order"] = (inputs,), torch.int32
        if self.static:
            kinds["input_scale"] = (1,), torch.float32
        return kinds

    def dequantize(self, tensors: Tensors) -> Tensor:
        """float32 [outputs, inputs], with the columns in the inputs' order."""
        weight, scales = tensors["weight"], tensors["scales"]
        if self.element == "codes":
            books = torch.arange(self.books, device=weight.device)
            codes = weight.int() & 2**self.bits - 1
            entries = tensors["codebooks"][tensors["tables"][:, None, None], books, codes]
            values = entries.sum(2, dtype=torch.float32)
        elif self.element == "fp8":
            values = weight.float()
        elif self.element == "lookup":
            values = self._look_up(weight).float()
        elif self.element == "fp4":
            values = fp4.decode_fp4(unpack_bits(weight, self.bits))
            scales = fp4.decode_scales(scales, tensors["global_scales"])
        else:
            values = unpack_bits(weight, self.bits).float().sub_(2 ** (self.bits - 1))
        values = values.view(*scales.shape, -1).mul_(scales[..., None])
        if self.offsets:
            values += tensors["offsets"][..., None]
        values = values.flatten(1)
        return values[:, tensors["order"].argsort()] if self.reordered else values

    def _look_up(self, weight: Tensor) -> Tensor:
        levels = torch.tensor(self.levels, dtype=torch.int8, device=weight.device)
        return levels[unpack_bits(weight, self.bits).int()]

    def scale_tensors(self, scales: Tensor) -> Tensors:
        """What holds the float32 `scales`, [outputs, groups]. For fp4, none may be negative."""
        if self.element != "fp4":
            return {"scales": scales.to(self.scale_dtype)}
        return dict(zip(("scales", "global_scales"), fp4.encode_scales(scales), strict=True))

    def quantize(self, weight: Tensor) -> Tensors:
        """Round [outputs, inputs] to the nearest values. Makes no SHARED tensor, and no codes."""
        groups = weight.float().reshape(len(weight), -1, self.group or weight.shape[1])
        low, high = groups.aminmax(dim=2)
        middle, tensors = 2 ** (self.bits - 1), {}
        if self.element == "fp8":
            scales = torch.maximum(-low, high) / FP8_MAX
            if self.group:  # Square blocks share a scale, as in published checkpoints.
                blocks = F.max_pool1d(scales.T, self.group, ceil_mode=True).T
                scales = blocks.repeat_interleave(self.group, dim=0)[: len(weight)].contiguous()
        elif self.element == "fp4":
            scales = torch.maximum(-low, high) / fp4.FP4_MAX
        elif self.element == "lookup":
            scales = low.where(-low > high, high) / max(self.levels, key=abs)
            if self.offsets:
                tensors["offsets"] = torch.zeros_like(scales, dtype=self.scale_dtype)
        elif self.offsets:
            scales = (high - low) / (2 * middle - 1)
            tensors["offsets"] = (low + middle * scales).to(self.scale_dtype)
            groups = groups - tensors["offsets"][..., None]
        else:  # There is one more negative value, so a scale's sign gives it to the largest weight.
            larger, smaller = low.where(-low > high, high), high.where(-low > high, low)
            reach = torch.maximum(larger.abs() / middle, smaller.abs() / (middle - 0.5))
            scales = reach.copysign(-larger)
        tensors |= self.scale_tensors(scales)
        scales = tensors["scales"]
        if self.element == "fp4":
            scales = fp4.decode_scales(scales, tensors["global_scales"])
        values = (groups / scales.where(scales != 0, 1)[..., None]).flatten(1)
        if self.element == "fp8":
            return tensors | {"weight": values.clamp_(-FP8_MAX, FP8_MAX).to(FP8)}
        if self.element == "fp4":
            return tensors | {"weight": pack_bits(fp4.encode_fp4(values), self.bits)}
        if self.element == "lookup":
            midpoints = values.new_tensor(self.levels).unfold(0, 2, 1).mean(1)
            indices = torch.bucketize(values, midpoints).to(torch.uint8)
            return tensors | {"weight": pack_bits(indices, self.bits)}
        values = values.round_().add_(middle).clamp_(0, 2 * middle - 1).to(torch.uint8)
        return tensors | {"weight": pack_bits(values, self.bits)}

    def widen(self, tensors: Tensors, wider: "QuantScheme", inputs: int) -> Tensors:
        """The same weight in a scheme that `common_scheme` found."""
        tensors = dict(tensors)
        if self.levels and not wider.levels:
            tensors["weight"] = self._look_up(tensors["weight"]).view(torch.uint8) ^ 128
        elif wider.bits != self.bits:
            shift = 2 ** (wider.bits - 1) - 2 ** (self.bits - 1)
            values = unpack_bits(tensors["weight"], self.bits) + shift
            tensors["weight"] = pack_bits(values, wider.bits)
        if wider.offsets and not self.offsets:
            tensors["offsets"] = torch.zeros_like(tensors["scales"])
        if wider.group != self.group:
            for kind in {"scales", "offsets"} & tensors.keys():
                tensors[kind] = tensors[kind].repeat_interleave(
                    (self.group or inputs) // wider.group, dim=1
                )
        return tensors

    def quantize_activations(self, x: Tensor, input_scale: Tensor | None) -> Tensor:
        """float32 `x` as the matmul sees it."""
        if not self.activations:
            return x
        groups = x.unflatten(-1, (-1, self.group or x.shape[-1]))
        if self.activations.endswith("fp4"):
            largest = groups.abs().amax(-1, keepdim=True)
            if input_scale is None:
                scales = fp4.mx_scales(largest)
            else:  # NVFP4's scales are e4m3 themselves, in units of `input_scale`.
                scales = (largest / fp4.FP4_MAX / input_scale).clamp_(max=FP8_MAX)
                scales = scales.to(FP8).float() * input_scale
            return (fp4.round_fp4(groups / F.threshold(scales, 0, 1)) * scales).flatten(-2)
        limit = FP8_MAX if self.activations == "fp8" else 127.5
        if input_scale is None:
            input_scale = F.threshold(groups.abs().amax(-1, keepdim=True), 0, 1) / limit
        values = groups / input_scale
        if self.activations == "fp8":
            values = values.clamp_(-limit, limit).to(FP8).float()
        else:
            values = values.round_().clamp_(-128, 127)
        return (values * input_scale).flatten(-2)


def common_scheme(schemes: Iterable[QuantScheme]) -> QuantScheme | None:
    """One that holds the weights of each of `schemes` with no loss, if there is one."""
    first, *others = distinct = list(dict.fromkeys(schemes))
    if not others:
        return first
    if any(each.levels != first.levels for each in others):
        as_bytes = partial(replace, element="int", bits=8, levels=())
        distinct = [as_bytes(each) if each.levels else each for each in distinct]
    joined = {
        "bits": max(each.bits for each in distinct),
        "group": math.gcd(*(each.group for each in distinct)),
        "offsets": any(each.offsets for each in distinct),
    }
    common, *rest = {replace(each, **joined) for each in distinct}  # type: ignore[arg-type]
    return common if common.element != "codes" and not rest else None
