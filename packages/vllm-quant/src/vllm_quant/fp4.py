"""MXFP4 and NVFP4, which several tools store alike under names of their own.

Both are e2m1 values, two to a byte with the first in its low bits. MXFP4 scales each 32 by a power
of two (e8m0). NVFP4 scales each 16 by an e4m3 number, and the whole matrix by a float32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm.api import CheckpointError, QuantScheme, StoredModule, StoredWeight
from vllm_quant.stored import positive, present, require_type, scalar_shape

MX_GROUP, NV_GROUP = 32, 16


class Nvfp4Names(NamedTuple):
    """What a tool calls a module's tensors."""

    weight: str
    global_scale: str
    input_scale: str
    inverted: bool  # The last two divide, rather than multiply.


def mxfp4(
    module: StoredModule, weight: str, scales: str, rounds_inputs: bool = False
) -> StoredWeight:
    """`weight` and `scales` name the tensors. The first may have an axis for its groups."""
    scheme = _scheme(module, MX_GROUP, activations="mxfp4" if rounds_inputs else None)
    by_group = module.outputs, module.inputs // MX_GROUP
    shapes: dict[str, tuple[int, ...]] = {weight: (module.outputs, module.inputs // 2)}
    if len(present(module, weight).get(weight, ())) == 3:
        shapes[weight] = *by_group, MX_GROUP // 2
    require_type(module, weight, torch.uint8, torch.int8)
    require_type(module, scales, torch.uint8, torch.float8_e8m0fnu)

    def convert(stored: dict[str, Tensor]) -> dict[str, Tensor]:
        # These are float32's own exponents. 255, which is NaN, becomes infinite and is refused.
        powers = (stored[scales].view(torch.uint8).int() << 23).view(torch.float32)
        return {
            "weight": stored[weight].view(torch.uint8).flatten(1),
            **scheme.scale_tensors(powers),
        }

    return StoredWeight(scheme, shapes | {scales: by_group}, convert, axes={weight: (0, 1)})


def nvfp4(module: StoredModule, names: Nvfp4Names, rounds_inputs: bool) -> StoredWeight:
    activations = "nvfp4" if rounds_inputs else None
    scheme = _scheme(module, NV_GROUP, activations=activations, static=rounds_inputs)
    shapes = present(module, names.input_scale) | {
        names.weight: (module.outputs, module.inputs // 2),
        "weight_scale": (module.outputs, module.inputs // NV_GROUP),
        names.global_scale: scalar_shape(module, names.global_scale),
    }
    if rounds_inputs:
        shapes[names.input_scale] = scalar_shape(module, names.input_scale)
    require_type(module, names.weight, torch.uint8)
    require_type(module, "weight_scale", torch.float8_e4m3fn)

    def convert(stored: dict[str, Tensor]) -> dict[str, Tensor]:
        scales, factor = stored["weight_scale"].float(), stored[names.global_scale].float()
        if (scales < 0).any() or factor < 0:
            raise CheckpointError(
                f"{module.name} has negative scales, and NVFP4's have no sign. The checkpoint may "
                "be damaged: download or quantize it again."
            )
        tensors = {"weight": stored[names.weight], **scheme.scale_tensors(scales)}
        tensors["global_scales"] *= 1 / factor if names.inverted else factor
        if rounds_inputs:
            scale = positive(module, stored[names.input_scale])
            tensors["input_scale"] = 1 / scale if names.inverted else scale
        return tensors

    return StoredWeight(scheme, shapes, convert, axes={names.weight: (0, 1)})


def _scheme(module: StoredModule, group: int, **values: Any) -> QuantScheme:
    if module.inputs % group:
        raise CheckpointError(
            f"{module.name} has {module.inputs} inputs, and this FP4 format needs a multiple of "
            f"{group}. Leave it out when quantizing."
        )
    return QuantScheme(element="fp4", bits=4, group=group, **values)
