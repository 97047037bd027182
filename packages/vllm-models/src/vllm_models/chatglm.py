"""ChatGLM 2 and 3, and GLM-4 in the same format."""

from functools import partial
from typing import Any, ClassVar

from torch import nn

from vllm.api import AttentionStyle, GatedMLP, Rope
from vllm_models.llama import Llama, as_llama

_LLAMA_KEYS = {
    "num_layers": "num_hidden_layers",
    "padded_vocab_size": "vocab_size",
    "ffn_hidden_size": "intermediate_size",
    "kv_channels": "head_dim",
    "seq_length": "max_position_embeddings",
    "layernorm_epsilon": "rms_norm_eps",
}
_DEFAULTS = {"multi_query_attention": False, "add_bias_linear": False, "add_qkv_bias": False}


class ChatGLM(Llama):
    renames: ClassVar = {
        r"^transformer\.embedding\.word_embeddings\.": "model.embed_tokens.",
        r"^transformer\.encoder\.": "model.",
        r"\.self_attention\.query_key_value\.": ".self_attn.qkv_proj.",
        r"\.self_attention\.dense\.": ".self_attn.o_proj.",
        r"\.dense_h_to_4h\.": ".gate_up_proj.",
        r"\.dense_4h_to_h\.": ".down_proj.",
        r"\.final_layernorm\.": ".norm.",
        r"^transformer\.output_layer\.": "lm_head.",
    }
    ignored = (r"\.rotary_pos_emb\.",)
    fixed_options: ClassVar = Llama.fixed_options | {
        "position_encoding_2d": None,  # The first ChatGLM, whatever its value.
        "apply_residual_connection_post_layernorm": False,
        "post_layer_norm": True,
        "pre_seq_len": None,
        "rmsnorm": True,
        "vision_config": None,
    }

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = values | {new: values[old] for old, new in _LLAMA_KEYS.items() if old in values}
        if values.get("multi_query_attention"):
            values["num_key_value_heads"] = values.get("multi_query_group_num", 1)
        rope, ratio = {"rope_theta": 1e4, "partial_rotary_factor": 0.5}, values.get("rope_ratio", 1)
        # ChatGLM2 divides positions by the ratio, and later ones multiply the base by it. Only for
        # ChatGLM2 is the context 2048 times the ratio, which holds whatever a tuned copy is called.
        stretched = values.get("seq_length") == 2048 * ratio
        if ratio != 1 and (stretched or "chatglm2" in str(values.get("_name_or_path")).lower()):
            length = values.get("max_position_embeddings", 2048)
            values["max_position_embeddings"] = int(length / ratio)
            scaling = {"rope_type": "linear", "factor": float(ratio)}
        else:
            scaling = {"rope_theta": 1e4 * ratio}
        values["rope_scaling"] = rope | scaling | (values.get("rope_scaling") or {})
        return as_llama(values, rms_norm_eps=1e-5, **_DEFAULTS)

    def style(self, index: int) -> AttentionStyle:
        config = self.config
        return AttentionStyle(
            qkv_bias=config.add_qkv_bias or config.add_bias_linear,
            output_bias=config.add_bias_linear,
            storage="merged" if config.multi_query_attention else "by KV head",
            rope=partial(Rope, interleaved=True),
        )

    def make_mlp(self, index: int) -> nn.Module:
        size, inner = self.config.hidden_size, self.config.intermediate_size
        return GatedMLP(size, inner, "silu", self.config.add_bias_linear, merged=True)
