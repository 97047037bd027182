"""MXFP4 as gpt-oss has it: each matrix of the experts is `blocks` and `scales`."""

from vllm.api import StoredModule, StoredWeight
from vllm_quant.fp4 import mxfp4
from vllm_quant.settings import SavedMethod


class Mxfp4(SavedMethod):
    def weight(self, module: StoredModule) -> StoredWeight | None:
        # Whatever its list of exclusions says, this format is for experts alone.
        if module.tensors is None and "experts" not in module.name.split("."):
            return None
        if not self.is_quantized(module, "blocks", "scales"):
            return None
        return mxfp4(module, "blocks", "scales")
