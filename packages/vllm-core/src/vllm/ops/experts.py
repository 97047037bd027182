"""A mixture of experts (MoE): choosing each token's experts, and running them."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.base import Op
from vllm.ops.dense import ActivatedLinearOp, LinearOp


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a token's scores become its choice of experts, and their routing weights."""

    experts: int
    top_k: int
    sigmoid: bool = False  # Scores are the logits' sigmoids, and else their softmax.
    normalize: bool = False  # Weights are the chosen scores, made to add up to one if so,
    scale: float = 1.0  # times this.
    # Experts form equal `groups`, of which only the best `top_groups` may be chosen from.
    groups: int = 1
    top_groups: int = 1
    group_leaders: int = 1  # A group is as good as the sum of this many of its best scores.


@dataclass(eq=False)
class RouteOp(Op):
    """From tokens to their experts (int32) and routing weights (float32), [tokens, top_k].

    The logits are `x @ weight.T + logit_bias`, in float32. `bias` affects the choice, and not the
    weights; `scales` multiplies the weights last. Those three are float32 [experts]. Tokens from
    `count[0]` on are padding, and get the expert -1. A token's experts differ, even from NaN.
    """

    size: int
    routing: Routing
    dtype: torch.dtype

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        count: Tensor | None,
        logit_bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        routing = self.routing
        logits = F.linear(x.float(), weight.float(), logit_bias)
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
        choice_scores = scores if bias is None else scores + bias
        if routing.top_groups < routing.groups:
            choice_scores = choice_scores.unflatten(1, (routing.groups, -1))
            best = choice_scores.topk(routing.group_leaders).values.sum(-1).topk(routing.top_groups)
            closed = torch.full_like(choice_scores[..., 0], -torch.inf).scatter_(1, best.indices, 0)
            choice_scores = (choice_scores + closed[..., None]).flatten(1)
        ids = choice_scores.topk(routing.top_k).indices
        topk_weights = scores.gather(1, ids)
        if routing.normalize:
            topk_weights /= topk_weights.sum(-1, keepdim=True) + 1e-20
        if scales is not None:
            topk_weights *= scales[ids]
        if count is not None:
            ids.masked_fill_(torch.arange(len(x), device=x.device)[:, None] >= count, -1)
        return ids.int(), topk_weights * routing.scale


@dataclass(eq=False)
class SoftplusRouteOp(Op):
    """As `RouteOp` with no groups, but scores are the square roots of the logits' softplus.

    `guide` is its `bias`, or if `hashed`, each token id's experts, int32 [vocabulary, top_k]. One
    that is listed again gets all of its weight in its first place, and -1 in the others.
    """

    size: int
    routing: Routing
    dtype: torch.dtype
    hashed: bool

    def __call__(
        self, x: Tensor, weight: Tensor, guide: Tensor, token_ids: Tensor, count: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        routing, scores = self.routing, F.softplus(F.linear(x.float(), weight.float())).sqrt()
        ids = guide[token_ids] if self.hashed else (scores + guide).topk(routing.top_k).indices
        same = ids[:, :, None] == ids[:, None]
        repeated = same.tril(-1).any(2)
        topk_weights = scores.gather(1, ids.long()) * same.sum(2) * ~repeated
        if routing.normalize:
            topk_weights /= topk_weights.sum(-1, keepdim=True) + 1e-20
        if count is not None:
            repeated |= torch.arange(len(x), device=x.device)[:, None] >= count
        return ids.masked_fill(repeated, -1).int(), topk_weights * routing.scale


@dataclass(eq=False)
class ExpertsOp(Op):
    """For each token, `addend` plus the sum over its experts of `weight * down(gate_up(x))`.

    `gate_up` and `down` are one expert's ops, already bound. Either may have a bias, and the
    activation need not be gated. The expert -1 adds nothing.
    """

    experts: int
    top_k: int
    gate_up: ActivatedLinearOp
    down: LinearOp
    max_tokens: int

    capturable: ClassVar[bool] = False  # The reference asks the device which experts to run.

    @property
    def quantized(self) -> bool:
        """Whether either projection is more than a plain weight and its bias."""
        linears = self.gate_up.linear, self.down
        return any(len(fields(op)) > len(fields(LinearOp)) for op in linears)

    def prepare(self, gate_up: dict[str, Tensor], down: dict[str, Tensor]) -> Any:
        """Each is what that op's `tensors` lists, for all experts, stacked on a new first axis."""
        return [
            (
                self.gate_up.prepare({kind: each[expert] for kind, each in gate_up.items()}),
                self.down.prepare({kind: each[expert] for kind, each in down.items()}),
            )
            for expert in range(self.experts)
        ]

    def unpacker(self, weights: Any) -> Callable[[], list[dict[str, Tensor]]] | None:
        """As `LinearOp.unpacker`, for both arguments of `prepare`."""
        return None

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Any,
        addend: Tensor | None = None,
    ) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, ranks = (ids == expert).nonzero(as_tuple=True)
            gate_up, down = weights[expert]
            result = self.down(self.gate_up(x[tokens], gate_up), down)
            total.index_add_(0, tokens, result * topk_weights[tokens, ranks, None])
        return (total if addend is None else total + addend).to(x.dtype)
