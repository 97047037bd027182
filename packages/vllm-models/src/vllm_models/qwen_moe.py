"""Qwen's mixtures of experts. Qwen2's also has an expert that all tokens share."""

from typing import Any

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    Experts,
    GatedMLP,
    Linear,
    RMSNorm,
    Router,
    Routing,
    SigmoidGate,
    SparseMLP,
    layer_window,
)
from vllm_models.llama import Llama


class Qwen2MoeBlock(SparseMLP):
    def __init__(self, config: Any, router: Router, experts: Experts) -> None:
        super().__init__(router, experts)
        size, inner = config.hidden_size, config.shared_expert_intermediate_size
        self.shared_expert = GatedMLP(size, inner, config.hidden_act, reduced_by=experts)
        self.shared_expert_gate = Linear(size, 1)
        self.shared_expert_scale = SigmoidGate(size, partial=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        choice, gate = self.gate(x, batch), self.shared_expert_gate(x)
        shared = self.shared_expert_scale(self.shared_expert(x, batch), gate)
        return self.experts(x, *choice, shared)


def has_experts(config: Any, index: int) -> bool:
    dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    return bool(config.num_experts and not dense)


class Qwen3Moe(Llama):
    def style(self, index: int) -> AttentionStyle:
        bias, window = self.config.attention_bias, self.config.sliding_window
        return AttentionStyle(qkv_bias=bias, output_bias=bias, qk_norm=RMSNorm, window=window)

    def make_mlp(self, index: int) -> nn.Module:
        config, size = self.config, self.config.hidden_size
        count, top_k = config.num_experts, config.num_experts_per_tok
        if not has_experts(config, index):
            return super().make_mlp(index)
        return self.make_mixture(
            Router(size, Routing(experts=count, top_k=top_k, normalize=config.norm_topk_prob)),
            Experts(count, top_k, size, config.moe_intermediate_size, config.hidden_act),
        )

    def make_mixture(self, router: Router, experts: Experts) -> nn.Module:
        return SparseMLP(router, experts)


class Qwen2Moe(Qwen3Moe):
    def style(self, index: int) -> AttentionStyle:
        config = self.config
        return AttentionStyle(qkv_bias=config.qkv_bias, window=layer_window(config, index))

    def make_mixture(self, router: Router, experts: Experts) -> nn.Module:
        return Qwen2MoeBlock(self.config, router, experts)
