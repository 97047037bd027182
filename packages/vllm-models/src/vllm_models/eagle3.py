"""EAGLE-3: one layer that drafts from the target's hidden states and the token after each."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm.api import (
    AttentionStyle,
    Batch,
    BuildContext,
    CausalLM,
    CheckpointError,
    Embedding,
    GatedMLP,
    Layer,
    Linear,
    ModelConfig,
    OpBinder,
    RMSNorm,
    SelfAttention,
    load_model,
)
from vllm_models.draft_heads import BorrowedEmbedding, DraftHead, HeadDrafter


class DraftToTarget(Layer):
    """From the logits of the tokens that the head knows, to the whole vocabulary's."""

    def __init__(self, draft_size: int, size: int) -> None:
        super().__init__()
        self.draft_size, self.size = draft_size, size

    def bind(self, context: BuildContext, name: str) -> None:
        self._ids = context.allocate((self.draft_size,), torch.int64).zero_()
        if context.slots.stored(name)[1]:
            context.expect(f"{name}.offsets", self._ids)
        elif self.draft_size != self.size and context.slots.stored(name)[1] is not None:
            raise CheckpointError("The checkpoint lacks d2t, which places its tokens.")

    def prepare(self) -> None:
        self._ids += torch.arange(self.draft_size, device=self._ids.device)
        if self._ids.min() < 0 or self._ids.max() >= self.size:
            raise CheckpointError(f"Its d2t leads outside the vocabulary of {self.size} tokens.")

    def forward(self, logits: Tensor) -> Tensor:
        return logits.new_full((len(logits), self.size), -torch.inf).index_copy_(
            1, self._ids, logits
        )


class Eagle3Head(DraftHead):
    """Its states are from before its last norm."""

    renames: ClassVar = {
        r"^model\.": "",
        r"^(midlayer|layers\.0)\.": "",
        r"^d2t$": "draft_to_target.offsets",
    }
    ignored = (r"^t2d$", r"\.rotary_emb\.", r"^verifier_")

    def __init__(self, config: Any, embedding: Embedding, features: int) -> None:
        super().__init__(config)
        size, bias = config.hidden_size, config.attention_bias
        norm = partial(RMSNorm, size, config.rms_norm_eps)
        self.fc = Linear(features, size)
        self.embed_tokens = BorrowedEmbedding(embedding, size)
        self.input_layernorm, self.hidden_norm = norm(), norm()
        self.self_attn = SelfAttention(config, AttentionStyle(qkv_bias=bias, output_bias=bias))
        self.self_attn.qkv_proj.in_features = 2 * size
        self.post_attention_layernorm, self.norm = norm(), norm()
        self.mlp = GatedMLP(size, config.intermediate_size, config.hidden_act, config.mlp_bias)
        draft_size = getattr(config, "draft_vocab_size", None) or config.vocab_size
        self.lm_head = Linear(size, draft_size)
        self.draft_to_target = DraftToTarget(draft_size, config.vocab_size)
        self._norm_first = getattr(config, "norm_before_residual", False)

    def forward(self, batch: Batch) -> Tensor:
        tokens, _ = self.input_layernorm(self.embed_tokens(batch.token_ids))
        normed, stream = self.hidden_norm(self.states[: len(tokens)])
        x = self.self_attn.o_proj(self.self_attn(torch.cat([tokens, normed], dim=1), batch))
        x, stream = self.post_attention_layernorm(x, normed if self._norm_first else stream)
        return self.mlp(x, batch) + stream

    def logits(self, hidden: Tensor) -> Tensor:
        return self.draft_to_target(self.lm_head(self.norm(hidden)[0]))


class Eagle3(HeadDrafter):
    model: Eagle3Head

    @classmethod
    def recognizes(cls, values: Mapping[str, Any]) -> bool:
        """Its authors' heads pose as Llama, and only their vocabulary's size gives them away."""
        kinds = values.get("architectures"), values.get("speculators_model_type")
        return "eagle3" in str(kinds).lower() or "draft_vocab_size" in values

    @classmethod
    def config_overrides(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        layer = values.get("transformer_layer_config") or {}  # As the speculators library saves it.
        as_llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "auto_map": None}
        return {**layer, **as_llama}

    @classmethod
    def check_model(cls, draft: ModelConfig, target: ModelConfig) -> None:
        super().check_model(draft, target)
        config, theirs = draft.hf_config, target.hf_config.get_text_config()
        if config.num_hidden_layers != 1:
            raise CheckpointError(f"It has {config.num_hidden_layers} layers, and EAGLE-3 has one.")
        for option in "norm_before_fc", "fc_norm", "norm_output":
            if getattr(config, option, None):
                raise CheckpointError(f"Its config.json sets {option}, which isn't implemented.")
        size = getattr(config, "target_hidden_size", None) or config.hidden_size
        if size != theirs.hidden_size:
            raise CheckpointError(
                f"It reads hidden states of {size} features, and {target.model!r} has "
                f"{theirs.hidden_size}. Use a head that was trained for that model."
            )

    def build(self, target: CausalLM, ops: OpBinder) -> CausalLM:
        config = self.config.model_config.hf_config
        modules: Any = dict(target.named_modules())
        norms = [each for name, each in modules.items() if name.endswith(".input_layernorm")]
        norms = [norm for norm in norms if isinstance(norm, RMSNorm)]
        embedding = next((x for name, x in modules.items() if name.endswith("embed_tokens")), None)
        layers = _tapped_layers(config, len(norms))
        if embedding is None or not all(0 <= layer < len(norms) for layer in layers):
            raise CheckpointError(
                f"It reads the inputs of layers {layers}, and the target has {len(norms)} that are "
                "laid out like Llama's."
            )
        self.tapped = [norms[layer] for layer in layers]
        head = Eagle3Head(config, embedding, len(layers) * embedding.size)
        return load_model(head, self.config, self.platform, ops)

    def read_taps(self, streams: Tensor) -> Tensor:
        return self.model.fc(streams)


def _tapped_layers(config: Any, count: int) -> list[int]:
    """Those whose inputs it reads. Inside `eagle_config`, they are named by the layers before."""
    key = "eagle_aux_hidden_state_layer_ids"
    nested = (getattr(config, "eagle_config", None) or {}).get(key) or ()
    return getattr(config, key, None) or [x + 1 for x in nested] or [2, count // 2, count - 3]
