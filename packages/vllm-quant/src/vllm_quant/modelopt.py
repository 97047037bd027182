"""NVFP4 and FP8 as NVIDIA's ModelOpt exports them, alone or mixed."""

from vllm.api import ModelConfig, StoredModule, StoredWeight
from vllm_quant.fp4 import NV_GROUP, Nvfp4Names, nvfp4
from vllm_quant.fp8 import saved_fp8
from vllm_quant.settings import NameList, SavedMethod, Settings
from vllm_quant.stored import present

_NAMES = Nvfp4Names("weight", "weight_scale_2", "input_scale", inverted=False)
_ALGORITHMS = "fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4"
_MIXED = "mixed_precision"


class ModelOpt(SavedMethod):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        settings = self.settings = Settings(self.settings.get("quantization", self.settings))
        settings.choice("kv_cache_quant_algo", ("fp8", None))
        self._algorithm = _algorithm(settings, _MIXED, None)
        layers = Settings(settings.get("quantized_layers", {}), "quantized_layers")
        self._by_layer = {
            name: _algorithm(Settings(values, f"entry for {name}"))
            for name, values in layers.items()
        }
        self._layers = NameList(layers)

    def weight(self, module: StoredModule) -> StoredWeight | None:
        if not self.is_quantized(module, "weight_scale"):
            return None
        algorithm = self._algorithm_of(module) if self._algorithm == _MIXED else self._algorithm
        if algorithm is None:
            return None
        if algorithm.endswith("nvfp4"):
            return nvfp4(module, _NAMES, rounds_inputs=algorithm == "nvfp4")
        return saved_fp8(module, "weight_scale", static=algorithm == "fp8")

    def _algorithm_of(self, module: StoredModule) -> str | None:
        """The files decide where there are any, as entries don't name experts alike."""
        if module.tensors is None:
            return self._by_layer.get(self._layers.first(module.name) or "")
        static = present(module, _NAMES.input_scale)
        if present(module, _NAMES.global_scale):
            return "nvfp4" if static else "w4a16_nvfp4"
        return "fp8" if static else "fp8_per_channel_per_token"


def _algorithm(settings: Settings, *others: str | None) -> str | None:
    algorithm = settings.choice("quant_algo", (*_ALGORITHMS, *others))
    if "nvfp4" in str(algorithm):
        settings.choice("group_size", (NV_GROUP,), NV_GROUP)
    return algorithm
