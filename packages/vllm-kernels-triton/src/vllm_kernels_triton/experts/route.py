"""The router's logits, and each token's choice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import RouteOp, Routing, SoftplusRouteOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.state import softplus

_SPLITS = 8
_TAKEN = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=["count"])
def _router_logits(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out` is [tokens, SPLITS, EXPERTS]. A split takes every `SPLITS`-th tile of the inputs."""
    pdl_launch_dependents(PDL)
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :]
    depth = tl.program_id(2) * BLOCK_K + tl.arange(0, BLOCK_K)
    left, right = x + tokens * SIZE + depth[None, :], weight + experts * SIZE + depth[:, None]
    weights = tl.load(right, (experts < EXPERTS) & (depth < SIZE)[:, None], other=0)
    pdl_wait(PDL)
    inputs = tl.load(left, (tokens < count) & (depth < SIZE)[None, :], other=0)
    total = tl.dot(inputs, weights, input_precision="ieee")
    for done in range(SPLITS * BLOCK_K, SIZE, SPLITS * BLOCK_K):
        inside = depth + done < SIZE
        inputs = tl.load(left + done, (tokens < count) & inside[None, :], other=0)
        weights = tl.load(right + done, (experts < EXPERTS) & inside[:, None], other=0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    places = (tokens * SPLITS + tl.program_id(2)) * EXPERTS + experts
    tl.store(out + places, total, (tokens < count) & (experts < EXPERTS))


@triton.jit
def _ranks(values: tl.tensor, allowed: tl.tensor, BEST: tl.constexpr) -> tl.tensor:
    """Numbers the `BEST` highest of the allowed values from 0, and marks the rest -1."""
    # As integers, floats keep their order, NaN gets one too, and a warp reduces them at once.
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(allowed, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 1), _TAKEN)
    index, ranks = tl.arange(0, values.shape[0]), tl.full(values.shape, -1, tl.int32)
    for rank in tl.static_range(BEST):
        taken = index == tl.min(tl.where(keys == tl.max(keys), index, values.shape[0]))
        keys, ranks = tl.where(taken, _TAKEN, keys), tl.where(taken, rank, ranks)
    return ranks


@triton.jit
def _choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    logit_bias: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    topk_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_WIDTH: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    LEADERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    allowed, names = experts < EXPERTS, experts
    if count is not None:
        names = tl.where(token < tl.load(count), experts, -1)
    scores = tl.zeros([WIDTH], tl.float32)
    if logit_bias is not None:
        scores += tl.load(logit_bias + experts, allowed, other=0)
    if scales is not None:
        factors = tl.load(scales + experts, allowed)
    pdl_wait(PDL)
    for split in tl.static_range(SPLITS):
        places = logits + (token * SPLITS + split) * EXPERTS + experts
        scores += tl.load(places, allowed, other=float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)

    biased = scores
    if bias is not None:
        biased += tl.load(bias + experts, allowed)
    if TOP_GROUPS < GROUPS:
        groups = tl.arange(0, GROUPS_WIDTH)
        member = experts[None, :] // (EXPERTS // GROUPS) == groups[:, None]
        left = tl.where(member, biased[None, :], float("-inf"))
        group_scores = tl.zeros([GROUPS_WIDTH], tl.float32)
        for _ in tl.static_range(LEADERS):
            best, leaders = tl.max(left, 1, return_indices=True)
            group_scores, left = (
                group_scores + best,
                tl.where(experts == leaders[:, None], float("-inf"), left),
            )
        chosen = _ranks(group_scores, groups < GROUPS, TOP_GROUPS)
        allowed = tl.max(tl.where(member, chosen[:, None], -1), 0) >= 0
    ranks = _ranks(biased, allowed, TOP_K)
    if NORMALIZE:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0)) + 1e-20
    if scales is not None:
        scores *= factors
    tl.store(ids + token * TOP_K + ranks, names, ranks >= 0)
    tl.store(topk_weights + token * TOP_K + ranks, scores * SCALE, ranks >= 0)


@triton.jit
def _choose_by_softplus(
    logits: tl.tensor,
    guide: tl.tensor,
    token_ids: tl.tensor,
    count: tl.tensor,
    ids: tl.tensor,
    topk_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    PLACES: tl.constexpr,
    HASHED: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    places, scores = tl.arange(0, PLACES), tl.zeros([WIDTH], tl.float32)
    for split in tl.static_range(SPLITS):
        own = logits + (token * SPLITS + split) * EXPERTS + experts
        scores += tl.load(own, experts < EXPERTS, other=0)
    scores = tl.sqrt(softplus(scores))
    if HASHED:
        listed = guide + tl.load(token_ids + token).to(tl.int64) * TOP_K + places
        chosen = tl.load(listed, places < TOP_K, other=-1)
    else:
        biased = scores + tl.load(guide + experts, experts < EXPERTS, other=0)
        ranks = _ranks(biased, experts < EXPERTS, TOP_K)
        chosen = tl.max(tl.where(ranks[None, :] == places[:, None], experts[None, :], -1), 1)
    weights = tl.sum(tl.where(experts[None, :] == chosen[:, None], scores[None, :], 0), 1)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    same = chosen[:, None] == chosen[None, :]
    kept = tl.min(tl.where(same, places[None, :], PLACES), 1) == places
    weights = tl.where(kept, weights * tl.sum(same.to(tl.float32), 1) * SCALE, 0)
    if count is not None:
        kept &= token < tl.load(count)
    tl.store(ids + token * TOP_K + places, tl.where(kept, chosen, -1), places < TOP_K)
    tl.store(topk_weights + token * TOP_K + places, weights, places < TOP_K)


class _Router(TritonOp):
    _few_tokens: float = 1024  # Up to here the matmul uses split-K, to occupy more SMs.

    def _logits(self, x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
        """[tokens, splits, experts], to be summed over the splits."""
        width = triton.next_power_of_2(routing.experts)
        if len(x) <= self._few_tokens:
            tokens, rows, depth = 16, 16, 512 // x.itemsize
            splits = min(_SPLITS, triton.cdiv(x.shape[1], depth))
        else:
            tokens, rows, depth, splits = 64, min(64, max(16, width)), 64, 1
        logits = x.new_empty(len(x), splits, routing.experts, dtype=torch.float32)
        _router_logits[triton.cdiv(len(x), tokens), triton.cdiv(routing.experts, rows), splits](
            x.contiguous(),
            weight,
            logits,
            count=len(x),
            SIZE=x.shape[1],
            EXPERTS=routing.experts,
            SPLITS=splits,
            TOKENS=tokens,
            ROWS=rows,
            BLOCK_K=depth,
            **self.tuning.launch,
        )
        return logits


class TritonRoute(_Router, RouteOp):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        count: Tensor | None,
        logit_bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        routing, width = self.routing, triton.next_power_of_2(self.routing.experts)
        logits = self._logits(x, weight, routing)
        ids = x.new_empty(len(x), routing.top_k, dtype=torch.int32)
        topk_weights = torch.empty_like(ids, dtype=torch.float32)
        _choose_experts[(len(x),)](
            logits,
            bias,
            count,
            logit_bias,
            scales,
            ids,
            topk_weights,
            EXPERTS=routing.experts,
            WIDTH=width,
            SPLITS=logits.shape[1],
            TOP_K=routing.top_k,
            SIGMOID=routing.sigmoid,
            NORMALIZE=routing.normalize,
            SCALE=routing.scale,
            GROUPS=routing.groups,
            GROUPS_WIDTH=triton.next_power_of_2(routing.groups),
            TOP_GROUPS=routing.top_groups,
            LEADERS=routing.group_leaders,
            num_warps=1,
            **self.tuning.launch,
        )
        return ids, topk_weights


class TritonSoftplusRoute(_Router, SoftplusRouteOp):
    def __call__(
        self, x: Tensor, weight: Tensor, guide: Tensor, token_ids: Tensor, count: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        routing, logits = self.routing, self._logits(x, weight, self.routing)
        ids = x.new_empty(len(x), routing.top_k, dtype=torch.int32)
        topk_weights = torch.empty_like(ids, dtype=torch.float32)
        _choose_by_softplus[(len(x),)](
            logits,
            guide,
            token_ids,
            count,
            ids,
            topk_weights,
            EXPERTS=routing.experts,
            WIDTH=triton.next_power_of_2(routing.experts),
            SPLITS=logits.shape[1],
            TOP_K=routing.top_k,
            PLACES=triton.next_power_of_2(routing.top_k),
            HASHED=self.hashed,
            NORMALIZE=routing.normalize,
            SCALE=routing.scale,
            num_warps=1,
            **self.tuning.launch,
        )
        return ids, topk_weights
