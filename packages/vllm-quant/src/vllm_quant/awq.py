"""AWQ, as AutoAWQ and GPTQModel save it."""

import torch
from torch import Tensor

from vllm.api import ModelConfig, StoredModule, StoredWeight, pack_bits
from vllm_quant.groups import Groups, unpack_words
from vllm_quant.settings import SavedMethod
from vllm_quant.stored import require_type


class Awq(SavedMethod):
    settings_file = "quant_config.json"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        settings = self.settings
        settings.choice("bits" if "bits" in settings else "w_bit", (4,))
        settings.choice("version" if "version" in settings else "format", ("gemm",), "gemm")
        self._group = settings.group("q_group_size" if "q_group_size" in settings else "group_size")

    def weight(self, module: StoredModule) -> StoredWeight | None:
        if not self.is_quantized(module, "qweight"):
            return None
        groups = Groups(module, self._group)
        scheme = groups.scheme(bits=4, offsets=True)
        shapes = {
            "qweight": (module.inputs, module.outputs // 8),
            "qzeros": (groups.count, module.outputs // 8),
            "scales": (groups.count, module.outputs),
        }
        require_type(module, "qweight", torch.int32)
        require_type(module, "qzeros", torch.int32)

        def convert(stored: dict[str, Tensor]) -> dict[str, Tensor]:
            packed = pack_bits(_by_output(stored["qweight"]), 4)
            return groups.integers(
                scheme, packed, stored["scales"].t(), _by_output(stored["qzeros"])
            )

        return StoredWeight(scheme, shapes, convert, axes={"qweight": (1, 0)})


def _by_output(words: Tensor) -> Tensor:
    """A word holds eight outputs: the even ones, then the odd ones."""
    values = unpack_words(words, 4).view(len(words), -1, 2, 4)
    return values.permute(1, 3, 2, 0).reshape(-1, len(words))
