"""Gemma 2, 3 and 4."""

from typing import ClassVar

from vllm_quant.gguf.architectures.base import ROPE_FACTORS, Architecture, Config, mlp_modules
from vllm_quant.gguf.tensors import Stored, Unread


class _Gemma(Architecture):
    period: ClassVar = 6  # Of layers, of which the last has no window.
    modules: ClassVar = Architecture.modules | {
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def config(self) -> Config:
        window = self.value("attention.sliding_window", None)
        return super().config() | {
            "sliding_window": window or None,
            "layer_types": self.sliding_layer_types(self.period if window else 1),
            "final_logit_softcapping": self.value("final_logit_softcapping", None) or None,
        }

    def with_local_rope(self, rope: Config) -> Config:
        local = {"rope_type": "default", "rope_theta": self.value("rope.freq_base_swa", 10000.0)}
        return {"full_attention": rope, "sliding_attention": local}


class Gemma2(_Gemma):
    model_class, model_type = "Gemma2ForCausalLM", "gemma2"
    period = 2
    layers_of_27b: ClassVar = 46

    def config(self) -> Config:
        """Files don't give the queries' scale. That of the 27B model is the one exception."""
        config = super().config()
        of_27b = config["hidden_size"] // config["num_attention_heads"]
        return config | {
            "query_pre_attn_scalar": of_27b if self.layers == self.layers_of_27b else self.head_dim,
            "attn_logit_softcapping": self.value("attn_logit_softcapping", None),
        }

    def restore(self, module: str, tensor: Stored) -> Unread:
        return tensor.changed(lambda gains: gains - 1) if module.endswith("_norm") else tensor


class Gemma3(Gemma2):
    model_class, model_type = "Gemma3ForCausalLM", "gemma3_text"
    period = 6
    layers_of_27b = 62

    def rope(self) -> Config:
        return self.with_local_rope(super().rope())


class Gemma4(_Gemma):
    model_class, model_type = "Gemma4ForCausalLM", "gemma4_text"
    modules: ClassVar = _Gemma.modules | {
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        **mlp_modules("_exps", "experts.{}"),
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }

    def config(self) -> Config:
        config = super().config()
        types, kv_heads = config["layer_types"], self.kv_heads()
        first_global = types.index("full_attention")
        values = (f"blk.{first_global}.attn_{name}.weight" for name in ("v", "qkv"))
        config |= {
            "head_dim": self.value("attention.key_length_swa"),
            "num_key_value_heads": kv_heads[types.index("sliding_attention")],
            "global_head_dim": self.head_dim,
            "num_global_key_value_heads": kv_heads[first_global],
            "attention_k_eq_v": not any(map(self.has, values)),
            "num_kv_shared_layers": self.value("attention.shared_kv_layers", 0),
            "use_double_wide_mlp": len(set(self.by_layer("feed_forward_length"))) > 1,
            "hidden_size_per_layer_input": self.value("embedding_length_per_layer_input", 0),
        }
        if config["hidden_size_per_layer_input"]:
            table = Stored.find(self.header, "per_layer_token_embd.weight")
            config["vocab_size_per_layer_input"] = table.shape[0]
        if self.value("expert_count", 0):
            config |= self.experts() | {"enable_moe_block": True}
            config["top_k_experts"] = config.pop("num_experts_per_tok")
        return config

    def rope(self) -> Config:
        """The pairs that stay still have a huge divisor for their frequency."""
        divisors = self.floats(ROPE_FACTORS)
        rope = {"rope_type": "proportional", "rope_theta": self.value("rope.freq_base")}
        share = divisors.count(1) / len(divisors)
        return self.with_local_rope(rope | {"partial_rotary_factor": share})

    def key_width(self, layer: int) -> int:
        local = self.sliding_layer_types(self.period)[layer] == "sliding_attention"
        head_dim = self.value("attention.key_length_swa") if local else self.head_dim
        return self.kv_heads()[layer] * head_dim
