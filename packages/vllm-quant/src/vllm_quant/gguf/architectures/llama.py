"""Llama, and the families that differ from it in little but names."""

from typing import ClassVar

import torch

from vllm.api import CheckpointError
from vllm_quant.gguf.architectures.base import Architecture, Config, mlp_modules
from vllm_quant.gguf.header import Header
from vllm_quant.gguf.tensors import Computed, Stored, Unread

_MIXTRAL_MODULES = mlp_modules("_exps", "block_sparse_moe.experts.{}", "w1 w3 w2") | {
    "ffn_gate_inp": "block_sparse_moe.gate"
}


class Llama(Architecture):
    """Mistral too, and with experts, Mixtral."""

    model_class, model_type = "LlamaForCausalLM", "llama"
    modules: ClassVar = Architecture.modules | _MIXTRAL_MODULES

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        if self.value("expert_count", 0):
            self.model_class, self.model_type = "MixtralForCausalLM", "mixtral"

    def config(self) -> Config:
        if self.model_type == "mixtral":
            return super().config() | self.experts("num_local_experts", "intermediate_size")
        return super().config() | {"mlp_bias": self.has("ffn_up.bias")}

    def rope(self) -> Config:
        if "partial_rotary_factor" in (rope := super().rope()):
            raise CheckpointError(
                f"{self.header.path} applies RoPE to only some of a head's features, which isn't "
                "supported in GGUF for this architecture. Use the model's safetensors."
            )
        return rope

    def restore(self, module: str, tensor: Stored) -> Unread:
        if module not in ("attn_q", "attn_k"):
            return tensor
        # The file has the rows that RoPE turns together side by side.
        heads = tensor.shape[0] // self.head_dim
        return tensor.reorder(torch.arange(heads * self.head_dim).view(heads, -1, 2).mT.flatten())


class Mistral3(Llama):
    """Ministral 3 scales its queries by their position."""

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        self._beta = self.value("attention.temperature_scale", 0)
        if self._beta:
            self.model_class, self.model_type = "Ministral3ForCausalLM", "ministral3"

    def rope_scaling(self) -> Config:
        rope = super().rope_scaling()
        if gain := self.value("rope.scaling.yarn_log_multiplier", 0):
            rope |= {"mscale": 1.0, "mscale_all_dim": gain}
        return rope | ({"llama_4_scaling_beta": self._beta} if self._beta else {})


class MiniMaxM2(Architecture):
    model_class, model_type = "MiniMaxM2ForCausalLM", "minimax_m2"
    modules: ClassVar = Llama.modules | {
        "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"
    }

    def config(self) -> Config:
        return super().config() | self.experts("num_local_experts", "intermediate_size")


class GptOss(Architecture):
    model_class, model_type = "GptOssForCausalLM", "gpt_oss"
    modules: ClassVar = Architecture.modules | {
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
    }

    def config(self) -> Config:
        return super().config() | {
            **self.experts("num_local_experts", "intermediate_size"),
            "sliding_window": self.value("attention.sliding_window"),
            "layer_types": self.sliding_layer_types(period=2),
        }

    def rope_scaling(self) -> Config:
        """Earlier files don't say that its ramp between frequencies isn't rounded."""
        rope = super().rope_scaling()
        return {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope


class Phi3(Architecture):
    model_class, model_type = "Phi3ForCausalLM", "phi3"
    modules: ClassVar = Architecture.modules | {
        "attn_qkv": "self_attn.qkv_proj",
        "ffn_up": "mlp.gate_up_proj",
    }

    def config(self) -> Config:
        return super().config() | {
            "original_max_position_embeddings": self._original_length(),
            "sliding_window": self.value("attention.sliding_window", 0) or None,
        }

    def rope_scaling(self) -> Config:
        if not self.has("rope_factors_long.weight"):
            return super().rope_scaling()
        return {
            "rope_type": "longrope",
            "short_factor": self.floats("rope_factors_short.weight"),
            "long_factor": self.floats("rope_factors_long.weight"),
            "factor": self.value("context_length") / self._original_length(),
            "attention_factor": self.value("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": self._original_length(),
        }

    def _original_length(self) -> int:
        return self.value("rope.scaling.original_context_length", self.value("context_length"))


class Gpt2(Architecture):
    model_class, model_type = "GPT2LMHeadModel", "gpt2"
    layer_prefix = "transformer.h"
    _FLIPPED: ClassVar = {
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    }
    modules: ClassVar = _FLIPPED | {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
        "attn_norm": "ln_1",
        "ffn_norm": "ln_2",
    }

    def config(self) -> Config:
        return {
            "n_embd": self.value("embedding_length"),
            "n_inner": self.value("feed_forward_length"),
            "n_layer": self.layers,
            "n_head": self.value("attention.head_count"),
            "n_positions": self.value("context_length"),
            "layer_norm_epsilon": self.value("attention.layer_norm_epsilon"),
        }

    def restore(self, module: str, tensor: Stored) -> Unread:
        """Transformers has these as [inputs, outputs], unless they are quantized."""
        if module not in self._FLIPPED or tensor.packed_shape:
            return tensor
        return Computed(tensor.shape[::-1], lambda: tensor.read().t())
