"""EAGLE-3: one layer that drafts from the target's hidden states and the token after each."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vllm.api import (
    AttentionStyle,
    Batch,
    BuildContext,
    CausalLM,
    CheckpointError,
    Drafter,
    Embedding,
    GatedMLP,
    Layer,
    Linear,
    ModelConfig,
    OpBinder,
    RMSNorm,
    SelfAttention,
    StepPlan,
    load_model,
)


class BorrowedEmbedding(Embedding):
    """The target's, unless the checkpoint has its own."""

    def __init__(self, target_embedding: Embedding, size: int) -> None:
        super().__init__(target_embedding.count, size)
        self._target = [target_embedding]  # In a list, so that it is no submodule.

    def bind(self, context: BuildContext, name: str) -> None:
        if context.slots.stored(name)[1] or self._target[0].size != self.size:
            self._target.clear()
            super().bind(context, name)

    def prepare(self) -> None:
        if not self._target:
            super().prepare()

    def forward(self, ids: Tensor) -> Tensor:
        """Without the target's adapters."""
        return (self._target[0] if self._target else self).base_rows(ids)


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


class Eagle3Head(CausalLM):
    """`forward` reads each token's hidden state from `states`, and returns the next, unnormed."""

    renames: ClassVar = {
        r"^model\.": "",
        r"^(midlayer|layers\.0)\.": "",
        r"^d2t$": "draft_to_target.offsets",
    }
    ignored = (r"^t2d$", r"\.rotary_emb\.", r"^verifier_")
    states: Tensor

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


class Eagle3(Drafter):
    """It follows every step of the target, whose hidden states are gone by the next.

    Its key at a position depends on the token after. So the last key of a cached prefix may be
    that of another request's next token, which only lowers the acceptance rate a little.
    """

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
        self._tapped: list[RMSNorm] = [norms[layer] for layer in layers]
        head = Eagle3Head(config, embedding, len(layers) * embedding.size)
        return load_model(head, self.config, self.platform, ops)

    def attach(self, table: Any, max_padded_tokens: int) -> None:
        super().attach(table, max_padded_tokens)
        config = self.config.model_config
        zeros = partial(torch.zeros, dtype=config.dtype, device=self.platform.device)
        self._taps = zeros(max_padded_tokens, len(self._tapped), self._tapped[0].size)
        for index, norm in enumerate(self._tapped):
            norm.residual_taps = (*norm.residual_taps, self._taps[:, index])
        self.model.states = zeros(max_padded_tokens, config.hf_config.hidden_size)
        # What it made of each of a row's latest samples, by the sample's slot.
        self._results = zeros(len(self.verifier.latest), config.hf_config.hidden_size)
        self._first_sampled = np.zeros(len(self.tokens), np.int32)  # By row: the first's position.

    def follow(self, plan: StepPlan) -> None:
        pieces, slots, end = [], [], 0
        indices: list[int] = []
        for row, start, count, num_samples in zip(
            plan.rows, plan.starts, plan.counts, plan.num_samples(), strict=True
        ):
            sampled = [self.pending(row, depth) for depth in range(num_samples)]
            self._first_sampled[row] = first = start + 1 + count - num_samples
            pieces.append((row, start, self.tokens[row][start + 1 : first] + sampled))
            end += count
            indices += range(end - num_samples, end)
            slots += [-1 - token for token in sampled]
        self.model.states[:end] = self.model.fc(self._taps[:end].flatten(1))
        results = self.run(pieces)
        if indices:
            sources, targets = self.platform.upload(np.array([indices, slots], np.int64))
            self._results.index_copy_(0, targets, results.index_select(0, sources))

    def first_states(self, rows: np.ndarray, starts: np.ndarray) -> Tensor:
        accepted = np.maximum(starts - self._first_sampled[rows], 0)
        return self._results.index_select(
            0, self.platform.upload(self.verifier.slots(rows, accepted))
        )

    def next_states(
        self, states: Tensor, rows: np.ndarray, starts: np.ndarray, depth: int
    ) -> Tensor:
        self.model.states[: len(states)] = states
        pairs = zip(rows.tolist(), (starts + depth - 1).tolist(), strict=True)
        return self.run([(row, position, [self.pending(row, depth)]) for row, position in pairs])


def _tapped_layers(config: Any, count: int) -> list[int]:
    """Those whose inputs it reads. Inside `eagle_config`, they are named by the layers before."""
    key = "eagle_aux_hidden_state_layer_ids"
    nested = (getattr(config, "eagle_config", None) or {}).get(key) or ()
    return getattr(config, key, None) or [x + 1 for x in nested] or [2, count // 2, count - 3]
