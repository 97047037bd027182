"""LFM2, dense or with experts."""

from typing import ClassVar

from vllm_quant.gguf.architectures.base import Architecture, Config, mlp_modules
from vllm_quant.gguf.tensors import Stored, Unread


class Lfm2(Architecture):
    model_class, model_type = "Lfm2ForCausalLM", "lfm2"
    modules: ClassVar = Architecture.modules | {
        "token_embd_norm": "model.embedding_norm",
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.conv": "conv.conv",
        "shortconv.out_proj": "conv.out_proj",
        "ffn_norm": "ffn_norm",
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        **mlp_modules("", "feed_forward", "w1 w3 w2"),
        **mlp_modules("_exps", "feed_forward.experts.{}", "w1 w3 w2"),
    }

    def config(self) -> Config:
        config = super().config()
        return config | {
            "norm_eps": config["rms_norm_eps"],
            "layer_types": ["full_attention" if heads else "conv" for heads in self.kv_heads()],
            "conv_L_cache": self.value("shortconv.l_cache"),
            "conv_bias": self.has("shortconv.conv.bias"),
            "block_auto_adjust_ff_dim": False,
        }

    def restore(self, module: str, tensor: Stored) -> Unread:
        if module == "shortconv.conv" and len(tensor.shape) == 2:
            return tensor.reshaped(tensor.shape[0], 1, tensor.shape[1])
        return tensor


class Lfm2Moe(Lfm2):
    model_class, model_type = "Lfm2MoeForCausalLM", "lfm2_moe"

    def config(self) -> Config:
        return super().config() | {
            **self.experts(),
            "num_dense_layers": self.value("leading_dense_block_count", 0),
            "use_expert_bias": self.has("exp_probs_b.bias"),
            "norm_topk_prob": True,
            "routed_scaling_factor": self.value("expert_weights_scale", 1.0),
        }
