"""Round-to-nearest (RTN) quantization of any plain checkpoint, as it loads."""

from typing import ClassVar

from vllm.api import QuantizationMethod, QuantScheme, StoredModule, StoredWeight
from vllm_quant.settings import is_quantizable

_GROUP = 32


class Int8(QuantizationMethod):
    bits: ClassVar[int] = 8

    def weight(self, module: StoredModule) -> StoredWeight | None:
        if not is_quantizable(module):
            return None
        if module.inputs % _GROUP:
            return StoredWeight(QuantScheme(bits=8))
        # Errors in the embedding and the head reach the logits undamped.
        bits = self.bits if module.role == "linear" else 8
        return StoredWeight(QuantScheme(bits=bits, group=_GROUP))


class Int4(Int8):
    bits = 4
