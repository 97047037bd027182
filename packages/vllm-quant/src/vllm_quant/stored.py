"""What a checkpoint's files hold for one module: its tensors' types and shapes, and its scales."""

import torch
from torch import Tensor

from vllm.api import CheckpointError, StoredModule
from vllm_quant.groups import Groups


def require_type(module: StoredModule, kind: str, *dtypes: torch.dtype) -> None:
    """Packed bits mean nothing once a tool has cast them."""
    stored = (module.tensors or {}).get(kind)
    if stored is not None and stored.dtype not in dtypes:
        raise CheckpointError(
            f"{module.name}.{kind} is stored as {stored.dtype}, and this format needs "
            f"{' or '.join(map(str, dtypes))}. Check that config.json belongs to these weights."
        )


def present(module: StoredModule, *kinds: str) -> dict[str, tuple[int, ...]]:
    """The shapes of those of `kinds` that the files hold."""
    tensors = module.tensors or {}
    return {kind: tuple(tensors[kind].shape) for kind in kinds if kind in tensors}


def scale_shape(groups: Groups, rows: int, kind: str) -> tuple[int, ...]:
    """That of the scales for blocks of `rows` outputs, or the stored one if it means the same."""
    full = -(-groups.module.outputs // rows), groups.count
    stored = present(groups.module, kind).get(kind, full)
    return stored if groups.count == 1 and stored in ((), (1,), (1, 1), full[:1]) else full


def per_channel(scales: Tensor, groups: Groups, rows: int) -> Tensor:
    """float32 [outputs, groups], from what has `scale_shape`."""
    scales, outputs = scales.float().reshape(-1, groups.count), groups.module.outputs
    return scales.repeat_interleave(rows if len(scales) > 1 else outputs, dim=0)[:outputs]


def scalar_shape(module: StoredModule, kind: str) -> tuple[int, ...]:
    return () if present(module, kind).get(kind) == () else (1,)


def positive(module: StoredModule, input_scale: Tensor) -> Tensor:
    if not input_scale > 0:
        raise CheckpointError(
            f"The input scale of {module.name} is {input_scale.item()}, and must be positive. "
            "Calibrate the model again."
        )
    return input_scale.float().reshape(1)
