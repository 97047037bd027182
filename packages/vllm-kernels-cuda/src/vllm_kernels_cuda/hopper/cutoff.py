"""Top-k, min-p and top-p on so few rows that one block for each would leave most SMs idle."""

import torch
from torch import Tensor

from vllm.api import Platform
from vllm_kernels_cuda.hopper.kernel import kernel
from vllm_kernels_triton.cutoff import TritonCutoff

_MAX_ROWS = 32
_BLOCKS, _THREADS = 8, 512
_MAX_VOCAB = 50 * _BLOCKS * _THREADS  # For registers.
_MANTISSA_BITS = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}


class HopperCutoff(TritonCutoff):
    priority = 20

    def refusal(self) -> str | None:
        return f"it takes at most {_MAX_VOCAB} tokens" if self.vocab_size > _MAX_VOCAB else None

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._kernel = kernel("cutoff", torch.float16, (), VOCAB=self.vocab_size)

    def __call__(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> Tensor:
        if not 0 < len(logits) <= _MAX_ROWS:
            return super().__call__(logits, temperature, top_k, top_p, min_p)
        out = temperature.new_empty(len(logits))
        self._kernel.launch(
            (_BLOCKS, len(logits), 1),
            threads=_THREADS,
            shared=0,
            maps=[],
            tensors=[logits.contiguous(), temperature, top_k, top_p, min_p, out],
            ints=[_MANTISSA_BITS[logits.dtype]],
        )
        return out
