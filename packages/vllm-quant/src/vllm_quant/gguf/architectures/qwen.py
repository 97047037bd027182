"""Qwen2, Qwen3, Qwen3-Next and Qwen3.5, dense or with experts."""

from typing import ClassVar

import torch
from torch import Tensor

from vllm_quant.gguf.architectures.base import Architecture, Config, mlp_modules
from vllm_quant.gguf.tensors import Stored, Unread


class Qwen2(Architecture):
    model_class, model_type = "Qwen2ForCausalLM", "qwen2"


class Qwen3(Architecture):
    model_class, model_type = "Qwen3ForCausalLM", "qwen3"


class Qwen3Moe(Architecture):
    model_class, model_type = "Qwen3MoeForCausalLM", "qwen3_moe"

    def config(self) -> Config:
        return super().config() | self.experts() | {"norm_topk_prob": True}


class _SharedExpert(Architecture):
    modules: ClassVar = Architecture.modules | {
        **mlp_modules("_shexp", "mlp.shared_expert"),
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }

    def experts_with_shared(self) -> Config:
        shared = Stored.find(self.header, "blk.0.ffn_down_shexp.weight")
        return self.experts() | {"shared_expert_intermediate_size": shared.shape[-1]}

    def restore(self, module: str, tensor: Stored) -> Unread:
        return tensor.reshaped(1, tensor.shape[-1]) if module == "ffn_gate_inp_shexp" else tensor


class Qwen2Moe(_SharedExpert):
    model_class, model_type = "Qwen2MoeForCausalLM", "qwen2_moe"

    def config(self) -> Config:
        biased = self.has("attn_q.bias") or self.has("attn_qkv.bias")
        options = {"norm_topk_prob": False, "qkv_bias": biased}
        return super().config() | self.experts_with_shared() | options


class Qwen3_5(_SharedExpert):
    model_class, model_type = "Qwen3_5ForCausalLM", "qwen3_5_text"
    modules: ClassVar = _SharedExpert.modules | {
        "ssm_qkv": "linear_attn.in_proj_qkv",  # Files call it attn_qkv, as they do attention's.
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a.weight": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }

    @property
    def key_heads(self) -> int:
        return self.value("ssm.group_count")

    @property
    def value_heads(self) -> int:
        return self.value("ssm.time_step_rank")

    @property
    def value_dim(self) -> int:
        return self.value("ssm.inner_size") // self.value_heads

    def config(self) -> Config:
        linear = map(self._is_linear, range(self.layers))
        return super().config() | {
            "layer_types": ["linear_attention" if each else "full_attention" for each in linear],
            "linear_conv_kernel_dim": self.value("ssm.conv_kernel"),
            "linear_key_head_dim": self.value("ssm.state_size"),
            "linear_value_head_dim": self.value_dim,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
        }

    def rope(self) -> Config:
        return {"partial_rotary_factor": 1.0} | super().rope()

    def unfuse(self, layer: int, module: str, tensor: Stored) -> dict[str, Stored]:
        if module == "attn_qkv" and self._is_linear(layer):
            return {"ssm_qkv": tensor}
        if module == "attn_qkv_gate":
            values = self.value_heads * self.value_dim
            return tensor.cut({"ssm_qkv": self._queries_and_keys() + values, "attn_gate": values})
        if module == "ssm_beta_alpha":
            return tensor.cut(dict.fromkeys(("ssm_beta", "ssm_alpha"), self.value_heads))
        return super().unfuse(layer, module, tensor)

    def restore(self, module: str, tensor: Stored) -> Unread:
        if module.endswith("_norm") and module != "ssm_norm":
            return tensor.changed(lambda gains: gains - 1)
        tensor = self.regroup(module, tensor)
        if module == "ssm_a":
            return tensor.changed(lambda A: A.neg().log())
        if module == "ssm_conv1d":
            return tensor.reshaped(tensor.shape[0], 1, tensor.shape[-1])
        return super().restore(module, tensor)

    def regroup(self, module: str, tensor: Stored) -> Stored:
        """The file deals its value heads to the key heads by turns, and we keep them together."""
        if self.key_heads == self.value_heads:
            return tensor
        if module in ("ssm_qkv", "ssm_conv1d"):
            before = self._queries_and_keys()
            values = before + self._grouped(self.value_dim)
            return tensor.reorder(torch.cat([torch.arange(before), values]))
        if module == "attn_gate":
            return tensor.reorder(self._grouped(self.value_dim))
        if module in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            return tensor.reorder(self._grouped(1))
        if module == "ssm_out":
            return tensor.reorder_runs(self._grouped(1), self.value_dim)
        return tensor

    def _grouped(self, width: int) -> Tensor:
        rows = torch.arange(self.value_heads * width).view(-1, self.key_heads, width)
        return rows.transpose(0, 1).flatten()

    def _queries_and_keys(self) -> int:
        return 2 * self.key_heads * self.value("ssm.state_size")

    def _is_linear(self, layer: int) -> bool:
        return f"blk.{layer}.ssm_out.weight" in self.header.tensors


class Qwen3_5Moe(Qwen3_5):
    model_class, model_type = "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"

    def config(self) -> Config:
        return super().config() | self.experts_with_shared()


class Qwen3Next(Qwen3_5Moe):
    """It runs as Qwen3.5, which is the same model with its projections stored apart."""

    def unfuse(self, layer: int, module: str, tensor: Stored) -> dict[str, Stored]:
        shared = self.value_heads // self.key_heads
        if module == "ssm_ba":
            b, a = self._by_key_head(shared, shared)
            return tensor.split({"ssm_beta": b, "ssm_alpha": a})
        if module == "ssm_in":  # Of earlier files.
            keys, values = self.value("ssm.state_size"), shared * self.value_dim
            *qkv, z = self._by_key_head(keys, keys, values, values)
            return tensor.split({"ssm_qkv": torch.cat(qkv), "attn_gate": z})
        return super().unfuse(layer, module, tensor)

    def regroup(self, module: str, tensor: Stored) -> Stored:
        return tensor

    def _by_key_head(self, *widths: int) -> list[Tensor]:
        """Each part's rows, where a key head has all of its own before the next one's."""
        rows = torch.arange(self.key_heads * sum(widths)).view(self.key_heads, -1)
        return [part.flatten() for part in rows.split(list(widths), dim=1)]
