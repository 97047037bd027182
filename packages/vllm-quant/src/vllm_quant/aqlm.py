"""AQLM: each eight weights are a sum of entries from learned codebooks."""

import torch
from torch import Tensor

from vllm.api import ModelConfig, QuantScheme, StoredModule, StoredWeight
from vllm_quant.settings import SavedMethod
from vllm_quant.stored import require_type


class Aqlm(SavedMethod):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.settings.choice("in_group_size", (8,), 8)
        self.settings.choice("out_group_size", (1,), 1)
        books = self.settings.choice("num_codebooks", (1, 2, 4, 8), 1)
        bits = self.settings.choice("nbits_per_codebook", range(8, 17), 16)
        self._scheme = QuantScheme(element="codes", bits=bits, books=books, tables=1)

    def weight(self, module: StoredModule) -> StoredWeight | None:
        if not self.is_quantized(module, "codes"):
            return None
        scheme = self._scheme
        shapes = {
            "codes": (module.outputs, module.inputs // 8, scheme.books),
            "codebooks": (scheme.books, 2**scheme.bits, 1, 8),
            "scales": (module.outputs, 1, 1, 1),
        }
        require_type(module, "codes", torch.int8 if scheme.bits == 8 else torch.int16)

        def convert(stored: dict[str, Tensor]) -> dict[str, Tensor]:
            codes = stored["codes"]  # Signed, with the same bits.
            return {
                "weight": codes.view(torch.uint8) if scheme.bits == 8 else codes,
                "codebooks": stored["codebooks"].squeeze(2)[None],
                "tables": codes.new_zeros(len(codes), dtype=torch.int32),
                "scales": stored["scales"].flatten(1),
            }

        return StoredWeight(scheme, shapes, convert)
