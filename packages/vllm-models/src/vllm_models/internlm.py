"""InternLM, which is Llama with biases, and InternLM2, which stores it differently."""

from dataclasses import replace
from typing import Any, ClassVar

from vllm.api import AttentionStyle
from vllm_models.llama import Llama, as_llama


class InternLM(Llama):
    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A `rope_scaling` takes the place of the scaling in `rotary`."""
        rotary = values.get("rotary") or {}
        if (kind := rotary.get("type", "origin")) != "origin" and not values.get("rope_scaling"):
            scaling = {"rope_type": kind, "factor": float(rotary.get("scaling_factor", 1))}
            values = values | {"rope_scaling": scaling}
        bias, base = values.get("bias", True), rotary.get("base", 10000)
        return as_llama(values, attention_bias=bias, rope_theta=base)


class InternLM2(InternLM):
    renames: ClassVar = {
        r"\.tok_embeddings\.": ".embed_tokens.",
        r"\.attention_norm\.": ".input_layernorm.",
        r"\.attention\.wqkv\.": ".self_attn.qkv_proj.",
        r"\.attention\.wo\.": ".self_attn.o_proj.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
        r"\.feed_forward\.w3\.": ".mlp.up_proj.",
        r"\.feed_forward\.w2\.": ".mlp.down_proj.",
        r"^output\.": "lm_head.",
    }

    def style(self, index: int) -> AttentionStyle:
        return replace(super().style(index), storage="by KV head")
