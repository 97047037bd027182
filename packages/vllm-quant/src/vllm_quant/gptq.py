"""GPTQ, as AutoGPTQ and GPTQModel save it."""

import torch
from torch import Tensor

from vllm.api import CheckpointError, ModelConfig, StoredModule, StoredWeight
from vllm_quant.groups import Groups, as_bytes, unpack_words
from vllm_quant.marlin import marlin_weight
from vllm_quant.settings import SavedMethod, Settings, matches
from vllm_quant.stored import present, require_type


class Gptq(SavedMethod):
    settings_file = "quantize_config.json"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        key = "checkpoint_format" if "checkpoint_format" in self.settings else "format"
        self._format = self.settings.choice(key, ("gptq", "gptq_v2", "marlin"), "gptq")
        self.settings.choice("pack_dtype", ("int32",), "int32")
        self.settings.choice("rotation", (None,))

    def weight(self, module: StoredModule) -> StoredWeight | None:
        if not self.is_quantized(module, "qweight", "B"):
            return None
        settings = self._settings_of(module.name)
        groups = Groups(module, settings.group())
        if present(module, "B"):
            settings.choice("bits", (4,), 4)
            return marlin_weight(groups)
        bits = settings.choice("bits", (2, 3, 4, 8))
        ordered = settings.flag("desc_act", False) and not settings.flag("static_groups", False)
        scheme = groups.scheme(
            bits=bits,
            offsets=not settings.flag("sym", True),
            reordered=ordered and groups.count > 1,
        )
        shapes: dict[str, tuple[int, ...]] = {
            "qweight": (-(-module.inputs * bits // 32), module.outputs),
            "qzeros": (groups.count, -(-module.outputs * bits // 32)),
            "scales": (groups.count, module.outputs),
        }
        if scheme.reordered or present(module, "g_idx"):
            shapes["g_idx"] = (module.inputs,)
        if not module.bias:  # Some releases save one for every layer.
            shapes |= present(module, "bias")
        require_type(module, "qweight", torch.int32)
        require_type(module, "qzeros", torch.int32)

        def convert(stored: dict[str, Tensor]) -> dict[str, Tensor]:
            if "bias" in stored and stored["bias"].any():
                raise CheckpointError(
                    f"{module.name} has a bias that is not zero, though config.json gives that "
                    "layer none. Check that the config belongs to these weights."
                )
            zeros = self._zeros(stored["qzeros"], bits)[:, : module.outputs].t()
            packed, scales = as_bytes(stored["qweight"].t()), stored["scales"].t()
            return groups.integers(scheme, packed, scales, zeros, stored.get("g_idx"))

        return StoredWeight(scheme, shapes, convert, axes={"qweight": (1, 0)})

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        if self._format == "gptq_v2":
            return unpack_words(words, bits)
        # The first format stores each less one, and a zero borrows from the next in its word.
        if 32 % bits:
            return unpack_words(words, bits) + 1 & 2**bits - 1
        return unpack_words(words + (2**32 - 1) // (2**bits - 1), bits)

    def _settings_of(self, name: str) -> Settings:
        """With the first of the `dynamic` overrides that matches."""
        for pattern, values in Settings(self.settings.get("dynamic", {}), "dynamic").items():
            if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), name):
                return Settings(self.settings | Settings(values, "dynamic"))
        return self.settings
