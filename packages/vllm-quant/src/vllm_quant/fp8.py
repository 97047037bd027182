"""FP8 weights and activations: from a checkpoint saved so, or quantized as a plain one loads."""

import torch
from torch import Tensor

from vllm.api import (
    ModelConfig,
    QuantizationMethod,
    QuantScheme,
    StoredModule,
    StoredWeight,
)
from vllm_quant.fp4 import mxfp4
from vllm_quant.groups import Groups
from vllm_quant.settings import SavedMethod, is_quantizable
from vllm_quant.stored import (
    per_channel,
    positive,
    present,
    require_type,
    scalar_shape,
    scale_shape,
)

_E4M3 = "e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"


class Fp8(QuantizationMethod):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        saved = getattr(config.hf_config, "quantization_config", None)
        self._saved = SavedFp8(config) if saved else None

    def weight(self, module: StoredModule) -> StoredWeight | None:
        if self._saved:
            return self._saved.weight(module)
        if module.role == "linear" and is_quantizable(module):
            return StoredWeight(QuantScheme(element="fp8", activations="fp8"))
        return None


class SavedFp8(SavedMethod):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        settings = self.settings
        settings.choice("fmt", _E4M3, "e4m3")
        scaling = settings.choice("activation_scheme", ("dynamic", "static"), "dynamic")
        self._static = scaling == "static"
        blocks = "weight_block_size"
        self._block = settings.block(blocks) if blocks in settings else None
        self._fp4_experts = getattr(config.hf_config, "expert_dtype", None) == "fp4"

    def weight(self, module: StoredModule) -> StoredWeight | None:
        kind = "weight_scale_inv" if present(module, "weight_scale_inv") else "weight_scale"
        if not self.is_quantized(module, kind):
            return None
        if self._fp4_experts and "experts" in module.name.split("."):  # As DeepSeek V4 has them.
            return mxfp4(module, "weight", kind)
        return saved_fp8(module, kind, self._static, self._block)


def saved_fp8(
    module: StoredModule, kind: str, static: bool, block: tuple[int, int] | None = None
) -> StoredWeight:
    """`kind` names the scales. With no `block` they are for the tensor, or for each output."""
    rows, columns = block or (1, 0)
    groups = Groups(module, columns)
    scheme = groups.scheme(element="fp8", activations="fp8", static=static)
    shapes = {"weight": (module.outputs, module.inputs), kind: scale_shape(groups, rows, kind)}
    input_kind = next(iter(present(module, "act_scale", "activation_scale")), "input_scale")
    if static:
        shapes[input_kind] = scalar_shape(module, input_kind)
    require_type(module, "weight", torch.float8_e4m3fn)

    def convert(stored: dict[str, Tensor]) -> dict[str, Tensor]:
        scales = groups.spread(per_channel(stored[kind], groups, rows))
        tensors = {"weight": stored["weight"], "scales": scales}
        if static:
            tensors["input_scale"] = positive(module, stored[input_kind])
        return tensors

    return StoredWeight(scheme, shapes, convert, axes={"weight": (0, 1)})
