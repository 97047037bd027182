"""Multi-token prediction: drafting with a layer that the target's own checkpoint holds.

A family has one if it sets `mtp_renames`, from the checkpoint's names to those of `MtpHead`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vllm.api import Batch, CausalLM, CheckpointError, DecoderLM, Linear, OpBinder, load_model
from vllm_models.draft_heads import BorrowedEmbedding, DraftHead, HeadDrafter


class MtpHead(DraftHead):
    """Its embedding and its logits are the target's. The first layer serves for every depth."""

    ignored = (
        r"^(?!head\.)",
        r"^head\.layer\.(embed_tokens|shared_head\.head)\.",
        r"\.rotary_emb\.",
    )

    def __init__(self, target: Any) -> None:
        super().__init__(config := target.config)
        self.renames = target.mtp_renames  # type: ignore[misc]
        self._logits = target.lm_head.base_logits
        self.embed_tokens = BorrowedEmbedding(target.model.embed_tokens, config.hidden_size)
        self.head = nn.ModuleDict({name: target.make_norm() for name in ("enorm", "hnorm", "norm")})
        self.head["fc"] = Linear(2 * config.hidden_size, config.hidden_size)
        self.head["layer"] = target.make_layer(config.num_hidden_layers)

    def forward(self, batch: Batch) -> Tensor:
        head, tokens = self.head, self.embed_tokens(batch.token_ids)
        x = torch.cat(
            [head["enorm"](tokens)[0], head["hnorm"](self.states[: len(tokens)])[0]], dim=1
        )
        return head["norm"](*head["layer"](head["fc"](x), None, batch, last=False))[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden)


class Mtp(HeadDrafter):
    in_target = True

    def build(self, target: CausalLM, ops: OpBinder) -> CausalLM:
        if not isinstance(target, DecoderLM) or not hasattr(target, "mtp_renames"):
            raise CheckpointError(
                f"{type(target).__name__} has no layer for multi-token prediction that is "
                "implemented. Use another method, such as ngram."
            )
        self.tapped, target.model.narrows = [target.model.norm], False
        return load_model(MtpHead(target), self.config, self.platform, ops)

    def read_taps(self, streams: Tensor) -> Tensor:
        (norm,) = self.tapped
        return norm.op(streams, None, norm.weight, norm.bias)[0]
