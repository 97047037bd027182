"""GPTQ checkpoints that were saved in the order of the Marlin kernel's registers."""

import torch
from torch import Tensor

from vllm.api import CheckpointError, StoredWeight, pack_bits
from vllm_quant.groups import Groups, unpack_words
from vllm_quant.stored import present, require_type


def marlin_weight(groups: Groups) -> StoredWeight:
    module, scheme = groups.module, groups.scheme(bits=4)
    inputs, outputs = module.inputs, module.outputs
    if inputs % 16 or outputs % 64:
        raise CheckpointError(
            f"{module.name} is {outputs} by {inputs}, which Marlin's tiles of 64 by 16 can't hold. "
            "Check that config.json belongs to these weights."
        )
    require_type(module, "B", torch.int32)

    def convert(stored: dict[str, Tensor]) -> dict[str, Tensor]:
        # A tile is 32 lanes, (output % 8, input % 8 // 2), of four words, (output // 16), of
        # eight values, (input % 2, output % 16 // 8, input // 8).
        tiles = unpack_words(stored["B"], 4).view(inputs // 16, outputs // 64, 8, 4, 4, 2, 2, 2)
        values = tiles.permute(1, 4, 6, 2, 0, 7, 3, 5).reshape(outputs, inputs)
        run = (8, 8, 1) if groups.count > 1 else (4, 4, 2)
        scales = stored["s"].reshape(-1, *run).transpose(1, 2).reshape(-1, outputs)
        return groups.integers(scheme, pack_bits(values, 4), scales.t())

    shapes = {"B": (inputs // 16, 2 * outputs), "s": (groups.count, outputs)}
    return StoredWeight(scheme, {**shapes, **present(module, "workspace")}, convert)
