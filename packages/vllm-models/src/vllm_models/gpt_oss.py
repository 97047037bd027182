"""gpt-oss: attention sinks, short windows by turns, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import nn

from vllm.api import (
    Experts,
    Router,
    Routing,
    SelfAttention,
    SparseMLP,
    Stacking,
    layer_window,
)
from vllm_models.llama import Llama

_STACKING = Stacking(transposed=True, interleaved=True)


class GptOss(Llama):
    renames: ClassVar = Llama.renames | {r"\.mlp\.router\.": ".mlp.gate."}
    fixed_options: ClassVar = Llama.fixed_options | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}

    @classmethod
    def overflows_float16(cls, config: Any) -> bool:
        return True

    def make_attention(self, index: int) -> nn.Module:
        style = replace(self.style(index), window=layer_window(self.config, index))
        return SelfAttention(self.config, style, sinks=True)

    def make_mlp(self, index: int) -> nn.Module:
        config, size = self.config, self.config.hidden_size
        count, top_k = config.num_local_experts, config.num_experts_per_tok
        inner = config.intermediate_size
        # A softmax of the best logits is that of them all, normalized again.
        routing = Routing(experts=count, top_k=top_k, normalize=True)
        return SparseMLP(
            Router(size, routing, logit_bias=True),
            Experts(count, top_k, size, inner, "clamped_swiglu", bias=True, stacking=_STACKING),
        )
