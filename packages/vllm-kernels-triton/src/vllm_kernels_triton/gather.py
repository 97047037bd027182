"""Token ids and their embeddings."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import GatherOp, PendingTokensOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait

_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["count"])
def _pending_tokens(
    ids: tl.tensor, latest: tl.tensor, out: tl.tensor, count: tl.int32, PDL: tl.constexpr
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    index = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    tokens = tl.load(ids + index, index < count, other=0)
    tl.store(out + index, tl.load(latest - 1 - tokens, tokens < 0, other=tokens), index < count)


@triton.jit
def _gather(
    table: tl.tensor, index: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(table + tl.load(index + row).to(tl.int64) * SIZE + columns, columns < SIZE)
    tl.store(out + row * SIZE + columns, values, columns < SIZE)


class TritonPendingTokens(TritonOp, PendingTokensOp):
    def __call__(self, token_ids: Tensor, latest: Tensor) -> Tensor:
        out, count = torch.empty_like(token_ids), len(token_ids)
        grid = (triton.cdiv(count, _BLOCK.value),)
        _pending_tokens[grid](token_ids, latest, out, count, **self.tuning.launch)
        return out


class TritonGather(TritonOp, GatherOp):
    def __call__(self, table: Tensor, index: Tensor) -> Tensor:
        out = table.new_empty(len(index), self.size)
        grid = len(index), triton.cdiv(self.size, _BLOCK.value)
        _gather[grid](table, index, out, self.size, **self.tuning.launch)
        return out
