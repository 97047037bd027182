"""The compressed-tensors format, which llm-compressor writes."""

from typing import Any

import torch
from torch import Tensor

from vllm.api import CheckpointError, ModelConfig, StoredModule, StoredWeight, pack_bits
from vllm_quant.fp4 import MX_GROUP, NV_GROUP, Nvfp4Names, mxfp4, nvfp4
from vllm_quant.groups import Groups, as_bytes, unpack_words
from vllm_quant.settings import NameList, SavedMethod, Settings
from vllm_quant.stored import (
    per_channel,
    positive,
    present,
    require_type,
    scalar_shape,
    scale_shape,
)

_MXFP4, _NVFP4 = "mxfp4-pack-quantized", "nvfp4-pack-quantized"
_FORMATS = "pack-quantized", "float-quantized", "int-quantized", "naive-quantized", _MXFP4, _NVFP4
_NVFP4_NAMES = Nvfp4Names(
    "weight_packed", "weight_global_scale", "input_global_scale", inverted=True
)


class CompressedTensors(SavedMethod):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        settings = self.settings
        settings.choice("transform_config", (None, {}))
        sparsity = Settings(settings.get("sparsity_config", {}), "sparsity_config")
        sparsity.choice("format", ("dense",), "dense")
        groups = Settings(settings.get("config_groups", {}), "config_groups")
        self._groups = [Settings(values, f"config group {name}") for name, values in groups.items()]
        for group in self._groups:
            group["format"] = (group if "format" in group else settings).choice("format", _FORMATS)
        self._targets = [NameList(group.get("targets", ())) for group in self._groups]

    def weight(self, module: StoredModule) -> StoredWeight | None:
        if not self._groups or not self.is_quantized(module, "weight_scale"):
            return None
        group = self._group_of(module)
        weights = Settings(group.get("weights"), f"{group.where}'s weights")
        if group["format"] in (_MXFP4, _NVFP4):
            return _fp4(module, group, weights)
        floating = weights.choice("type", ("int", "float"), "int") == "float"
        bits = weights.choice("num_bits", (8,) if floating else range(2, 9))
        strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"))
        rows, size = 1, weights.group() if strategy == "group" else 0
        if strategy == "block":
            rows, size = weights.block("block_structure")
        groups = Groups(module, size)
        symmetric = weights.choice("symmetric", (True,) if floating else (True, False), True)
        scheme = groups.scheme(
            element="fp8" if floating else "int",
            bits=bits,
            offsets=not symmetric,
            reordered=bool(present(module, "weight_g_idx")),
            **_activations(group, floating, bits),
        )
        packed = bool(present(module, "weight_packed"))
        shapes = present(module, "weight_shape", "weight_zero_point", "input_zero_point")
        shapes |= present(module, "input_scale")
        shapes["weight_scale"] = scale_shape(groups, rows, "weight_scale")
        if packed:
            shapes["weight_packed"] = module.outputs, -(-module.inputs * bits // 32)
        else:
            shapes["weight"] = module.outputs, module.inputs
        zeros = (module.tensors or {}).get("weight_zero_point")
        if zeros is not None and zeros.dtype == torch.int32:
            shapes["weight_zero_point"] = -(-module.outputs * bits // 32), groups.count
        elif not symmetric:
            shapes["weight_zero_point"] = scale_shape(groups, rows, "weight_zero_point")
        if scheme.reordered:
            shapes["weight_g_idx"] = (module.inputs,)
        if scheme.static:
            shapes["input_scale"] = scalar_shape(module, "input_scale")
        require_type(module, "weight_packed", torch.int32)
        require_type(module, "weight", torch.float8_e4m3fn if floating else torch.int8)

        def convert(stored: dict[str, Tensor]) -> dict[str, Tensor]:
            scales, middle = per_channel(stored["weight_scale"], groups, rows), 2 ** (bits - 1)
            if floating:
                tensors = {"weight": stored["weight"], "scales": groups.spread(scales)}
            else:
                if (zeros := stored.get("weight_zero_point")) is not None:
                    if zeros.dtype == torch.int32:
                        zeros = unpack_words(zeros.t(), bits)[:, : module.outputs].t()
                    else:
                        zeros = per_channel(zeros, groups, rows) + middle
                if packed:
                    values = as_bytes(stored["weight_packed"])
                else:
                    values = pack_bits(stored["weight"].view(torch.uint8) + middle, bits)
                tensors = groups.integers(scheme, values, scales, zeros, stored.get("weight_g_idx"))
            if scheme.static:
                tensors["input_scale"] = positive(module, stored["input_scale"])
            return tensors

        axes = dict.fromkeys(["weight", "weight_packed"], (0, 1))
        return StoredWeight(scheme, shapes, convert, axes)

    def _group_of(self, module: StoredModule) -> Settings:
        """A target that names the module wins over one that names its class."""
        kind = "Embedding" if module.role == "embedding" else "Linear"
        for name in module.name, kind:
            for group, targets in zip(self._groups, self._targets, strict=True):
                if targets.first(name):
                    return group
        if len(self._groups) > 1:
            raise CheckpointError(
                f"{module.name} is quantized, but is a target of none of the config_groups."
            )
        return self._groups[0]


def _fp4(module: StoredModule, group: Settings, weights: Settings) -> StoredWeight:
    is_mx = group["format"] == _MXFP4
    size = weights.choice("group_size", (MX_GROUP if is_mx else NV_GROUP,))
    inputs = _inputs(group)
    rounds = [inputs.get(key) for key in ("type", "num_bits", "group_size")] == ["float", 4, size]
    if is_mx:
        return mxfp4(module, "weight_packed", "weight_scale", rounds)
    return nvfp4(module, _NVFP4_NAMES, rounds)


def _inputs(group: Settings) -> Settings:
    return Settings(group.get("input_activations", {}), f"{group.where}'s input_activations")


def _activations(group: Settings, floating: bool, bits: int) -> dict[str, Any]:
    """An activation format that no scheme has is left out, which only adds precision."""
    inputs = _inputs(group)
    alike = inputs.get("num_bits") == bits == 8 and (inputs.get("type") == "float") == floating
    if not alike or not inputs.flag("symmetric", True):
        return {}
    static = not inputs.get("dynamic")
    if static and inputs.get("strategy", "tensor") != "tensor":
        return {}
    return {"activations": "fp8" if floating else "int8", "static": static}
