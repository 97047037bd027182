"""Nemotron-H, dense or with experts."""

import math
from typing import ClassVar

from vllm_quant.gguf.architectures.base import Architecture, Config, mlp_modules
from vllm_quant.gguf.tensors import Computed, Stored, Unread

_KINDS = {"ssm_out": "M", "attn_output": "*", "ffn_down_exps": "E"}  # By a module that they have.


class NemotronH(Architecture):
    model_class, model_type = "NemotronHForCausalLM", "nemotron_h"
    modules: ClassVar = Architecture.modules | {
        "attn_norm": "norm",
        **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
        "attn_output": "mixer.o_proj",
        "ssm_in": "mixer.in_proj",
        "ssm_conv1d": "mixer.conv1d",
        "ssm_dt.bias": "mixer.dt_bias",
        "ssm_a.weight": "mixer.A_log",
        "ssm_d.weight": "mixer.D",
        "ssm_norm": "mixer.norm",
        "ssm_out": "mixer.out_proj",
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
        **mlp_modules("", "mixer"),
        **mlp_modules("_exps", "mixer.experts.{}"),
        **mlp_modules("_shexp", "mixer.shared_experts"),
    }

    def config(self) -> Config:
        heads = self.value("ssm.time_step_rank")
        epsilon = self.value("attention.layer_norm_rms_epsilon", None)
        config = {
            "hidden_size": self.value("embedding_length"),
            "intermediate_size": max(self.by_layer("feed_forward_length")),
            "hybrid_override_pattern": "".join(map(self._kind, range(self.layers))),
            "num_attention_heads": self.value("attention.head_count"),
            "num_key_value_heads": max(self.kv_heads()),
            "head_dim": self.head_dim,
            "max_position_embeddings": self.value("context_length"),
            "layer_norm_epsilon": epsilon or self.value("attention.layer_norm_epsilon"),
            "attention_bias": self.has("attn_output.bias"),
            "mlp_bias": self.has("ffn_up.bias"),
            "use_conv_bias": self.has("ssm_conv1d.bias"),
            "mamba_num_heads": heads,
            "mamba_head_dim": self.value("ssm.inner_size") // heads,
            "ssm_state_size": self.value("ssm.state_size"),
            "n_groups": self.value("ssm.group_count"),
            "conv_kernel": self.value("ssm.conv_kernel"),
        }
        if "E" not in config["hybrid_override_pattern"]:
            return config
        return config | {
            **self.experts("n_routed_experts"),
            "moe_shared_expert_intermediate_size": self.value("expert_shared_feed_forward_length"),
            "moe_latent_size": self.value("moe_latent_size", None),
            "norm_topk_prob": self.value("expert_weights_norm", False),
            "routed_scaling_factor": self.value("expert_weights_scale", 1.0),
            "n_group": self.value("expert_group_count", 1),
            "topk_group": self.value("expert_group_used_count", 1),
        }

    def restore(self, module: str, tensor: Stored) -> Unread:
        if module == "ssm_conv1d" and len(tensor.shape) == 2:
            return tensor.reshaped(tensor.shape[0], 1, tensor.shape[1])
        if module not in ("ssm_a", "ssm_d", "ssm_norm"):
            return tensor
        flat = tensor.reshaped(math.prod(tensor.shape))
        return Computed(flat.shape, lambda: flat.read().neg().log()) if module == "ssm_a" else flat

    def _kind(self, layer: int) -> str:
        kinds = (kind for name, kind in _KINDS.items() if self.has(f"blk.{layer}.{name}.weight"))
        return next(kinds, "-")
