"""The type of an 8-bit cache, and the scales that a checkpoint gives for it."""

import torch
from torch import Tensor

from vllm import checks
from vllm.exceptions import CheckpointError
from vllm.layers.base import BuildContext

_TYPES = {
    "auto": None,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
# Where tools put the keys' and the values' scale, within the module that attends.
_PLACES = (
    ("k_scale", "v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("kv_scale", "kv_scale"),
)
_UNUSED = "q_scale", "prob_scale", "q_proj.output_scale", "k_zero_point", "v_zero_point"


def cache_dtype(context: BuildContext) -> torch.dtype | None:
    name = context.config.cache_config.kv_cache_dtype
    if (dtype := _TYPES[name]) and context.platform.lacks(dtype):
        usable = [
            key for key, each in _TYPES.items() if not (each and context.platform.lacks(each))
        ]
        checks.refuse("kv_cache_dtype", name, f"{' or '.join(usable)} on this device")
    return dtype


class CacheScales:
    """One layer's. They are 1 unless the checkpoint has them and the cache is e4m3."""

    def __init__(self, context: BuildContext, layer: str) -> None:
        self._module = module = layer.rpartition(".")[0]
        dtype = cache_dtype(context)
        self._scales = torch.ones(2, device=context.platform.device) if dtype else None
        self._loaded: list[Tensor] = []
        if context.quantization:
            for kind in *_UNUSED, *(kind for place in _PLACES for kind in place):
                context.slots.ignore(f"{module}.{kind}")
        for place in _PLACES if context.quantization and dtype == torch.float8_e4m3fn else ():
            names = dict.fromkeys(f"{module}.{kind}" for kind in place)
            parts = (name.rpartition(".") for name in names)
            stored = [(context.slots.stored(owner)[1] or {}).get(kind) for owner, _, kind in parts]
            if shapes := [each.shape for each in stored if each is not None]:
                room = (context.allocate(shapes[0], torch.float32) for _ in names)
                self._loaded = list(map(context.expect, names, room))
                break

    def tensor(self) -> Tensor | None:
        """The keys' scale and the values', brought up to date at the same address."""
        if not self._loaded or self._scales is None:
            return self._scales
        # Of scales for each head, the largest suits them all.
        scales = torch.stack([self._loaded[0].max(), self._loaded[-1].max()])
        if not ((scales > 0) & scales.isfinite()).all():
            raise CheckpointError(
                f"The cache scales of {self._module} are {scales.tolist()}, and must be positive. "
                "Calibrate the model again, or use kv_cache_dtype='auto' or 'fp8_e5m2'."
            )
        return self._scales.copy_(scales)
