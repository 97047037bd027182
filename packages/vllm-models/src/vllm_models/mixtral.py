"""Mixtral: Mistral with a mixture of experts for each MLP."""

from typing import ClassVar

from torch import nn

from vllm.api import Experts, Router, Routing, SparseMLP
from vllm_models.llama import Mistral


class Mixtral(Mistral):
    renames: ClassVar = Mistral.renames | {r"\.block_sparse_moe\.": ".mlp."}

    def make_mlp(self, index: int) -> nn.Module:
        config, size = self.config, self.config.hidden_size
        count, top_k = config.num_local_experts, config.num_experts_per_tok
        inner, names = config.intermediate_size, ("w1", "w3", "w2")
        return SparseMLP(
            Router(size, Routing(experts=count, top_k=top_k, normalize=True)),
            Experts(count, top_k, size, inner, config.hidden_act, names),
        )
