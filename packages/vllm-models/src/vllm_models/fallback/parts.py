"""This engine's matmuls, in the places of Transformers' modules."""

from collections import Counter
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from vllm.api import (
    ACTIVATIONS,
    ActivationOp,
    Attention,
    BuildContext,
    ColumnParallelLinear,
    Embedding,
    Experts,
    Linear,
    LMHead,
    Part,
    RowParallelLinear,
    Stacking,
)
from vllm_models.fallback.stand_ins import Trial, is_linear, is_mixture, linear_sizes, noise

ACTIVATION_TRIALS = 4096  # Values on which two activations are compared, at least.


class _AnyShape:
    """For a layer of [tokens, features]: takes any leading axes, and any type."""

    dtype: torch.dtype | None = None  # Until `bind`.

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype or x.dtype).contiguous()
        return super().__call__(rows).to(x.dtype).unflatten(0, x.shape[:-1])  # type: ignore[misc]

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)  # type: ignore[misc]
        self.dtype = context.dtype


class AnyLinear(_AnyShape, Linear):
    pass


class AnyColumnParallel(_AnyShape, ColumnParallelLinear):
    pass


class AnyRowParallel(_AnyShape, RowParallelLinear):
    pass


class AnyHead(_AnyShape, LMHead):
    pass


class AnyLoneHead(AnyLinear):
    """With a bias, or with no embedding of its shape."""

    role = "head"


class AnyEmbedding(Embedding):
    def __call__(self, ids: Tensor) -> Tensor:
        return super().__call__(ids.reshape(-1).int()).unflatten(0, ids.shape)


class AnyExperts(Experts):
    _max_tokens = 1 << 30  # Until `bind`.

    def __call__(self, x: Tensor, ids: Tensor, topk_weights: Tensor) -> Tensor:
        """A model with no cache runs more tokens at once than a step has."""
        run, inputs = super().__call__, (x, ids.int(), topk_weights.float())
        pieces = (each.contiguous().split(self._max_tokens) for each in inputs)
        results = [run(*piece) for piece in zip(*pieces, strict=True)]
        return results[0] if len(results) == 1 else torch.cat(results)

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        self._max_tokens = context.config.step_tokens


def wide_values(*shape: int, seed: int = 0) -> Tensor:
    """Most are small and some are in the thousands, so that any clamp or cap shows."""
    values = noise(*shape, seed=seed)
    return values * (2 * values.abs()).exp()


def find_activation(inputs: Tensor, result: Tensor, gated: bool) -> str | None:
    """The activation that gives `result`. Gated inputs are the gates and then the values."""
    scale = 1 + inputs.chunk(2, dim=-1)[1].abs() if gated else 1
    for name in ACTIVATIONS:
        ours = ActivationOp(name, gated, torch.float32)(inputs)
        if ours.shape == result.shape and (ours / scale).allclose(result / scale, 1e-4, 1e-5):
            return name
    return None


class Replacements:
    """Which modules can become our layers: those that are only ever called, and share nothing."""

    def __init__(self, trial: Trial, expert_names: Sequence[str]) -> None:
        self._trial, self._model, self._expert_names = trial, trial.model, expert_names
        uses = Counter(id(x) for _, x in self._model.named_parameters(remove_duplicate=False))
        self._sharers = {  # The most places that one of a module's parameters is in.
            module: max((uses[id(x)] for x in module.parameters()), default=1)
            for module in trial.modules
        }
        self._paths = Counter(x for _, x in self._model.named_modules(remove_duplicate=False))

    def is_free(self, module: nn.Module, shared_by: int = 1) -> bool:
        unshared = module in self._sharers and self._sharers[module] <= shared_by
        return unshared and self._paths[module] == 1 and module not in self._trial.read

    def apply(self, towers: Collection[nn.Module]) -> bool:
        """Returns whether no experts are left to Transformers, whose loop waits for the device."""
        plan, own = (
            getattr(self._model, "tp_plan", None) or {},
            set(self._trial.modules) - set(towers),
        )
        for path, module in list(self._model.named_modules()):
            if module not in own or not self.is_free(module):
                continue
            if is_linear(module):
                style = next((plan[each] for each in plan if fnmatchcase(path, each)), None)
                self._model.set_submodule(path, self._linear(path, module, style))
            elif is_mixture(module) and (experts := self._experts(module)):
                self._model.set_submodule(path, experts)
        return not any(is_mixture(module) for module in own & set(self._model.modules()))

    def replace_vocabulary(self) -> None:
        """Before `apply`."""
        table, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        paths = {module: path for path, module in self._model.named_modules()}
        if not isinstance(table, nn.Embedding) or table not in self._trial.calls:
            return
        tied = getattr(head, "weight", None) is table.weight
        fits = type(head) is nn.Linear and head.bias is None and self.is_free(head, 1 + tied)
        fits = fits and head.weight.shape == table.weight.shape
        fits = fits and list(paths).index(table) < list(paths).index(head)
        if (tied and not fits) or not self.is_free(table, 1 + tied):
            return
        if (scale := _embedding_scale(table)) is not None:
            embedding = AnyEmbedding(table.num_embeddings, table.embedding_dim, scale)
            self._model.set_submodule(paths[table], embedding)
            if fits:
                self._model.set_submodule(paths[head], AnyHead(embedding, tied))

    def _linear(self, path: str, module: Any, style: str | None) -> Linear:
        """`style` is from the model's plan for tensor parallelism, which a dry run will check."""
        (inputs, outputs), bias = linear_sizes(module), module.bias is not None
        owner, _, name = path.rpartition(".")
        siblings = self._model.get_submodule(owner).children()
        attention = next((each for each in siblings if isinstance(each, Attention)), None)

        def parts(features: int) -> tuple[Part, ...]:
            if not attention:
                return ()
            attention.parallel = True
            heads = attention.num_kv_heads if name[:2] in ("k_", "v_") else attention.num_heads
            return () if features % heads else (Part(heads, features // heads),)

        transposed = isinstance(module, Conv1D)
        if module is self._model.get_output_embeddings():
            return AnyLoneHead(inputs, outputs, bias)
        if style == "colwise":
            return AnyColumnParallel(
                inputs, outputs, bias, parts=parts(outputs), transposed=transposed
            )
        if style == "rowwise":
            return AnyRowParallel(inputs, outputs, bias, parts=parts(inputs), transposed=transposed)
        return AnyLinear(inputs, outputs, bias, transposed=transposed)

    def _experts(self, module: Any) -> Experts | None:
        matrices = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
        biases = {f"{name}_bias" for name in matrices if module.has_bias}
        call = self._trial.calls.get(module)
        if set(module.state_dict()) != matrices | biases:
            return None
        if not call or len(call.args) != 3 or getattr(module, "has_post_expert_norm", False):
            return None
        count, size, inner = (
            module.down_proj.mT if module.is_transposed else module.down_proj
        ).shape
        x = wide_values(-(-ACTIVATION_TRIALS // inner), inner * (1 + module.has_gate))
        result = module._apply_gate(x) if module.has_gate else module.act_fn(x)
        interleaved = module.has_gate and not getattr(module, "is_concatenated", True)
        x = torch.cat([x[:, ::2], x[:, 1::2]], dim=1) if interleaved else x
        if not (activation := find_activation(x, result, module.has_gate)):
            return None
        usual = ("gate_proj", "up_proj", "down_proj")[not module.has_gate :]
        return AnyExperts(
            count,
            call.args[1].shape[-1],
            size,
            inner,
            activation,
            self._expert_names if len(self._expert_names) == len(usual) else usual,
            bias=module.has_bias,
            stacking=Stacking(transposed=module.is_transposed, interleaved=interleaved),
        )


def _embedding_scale(table: Any) -> float | None:
    """What it multiplies its rows by, if it does no more."""
    if len(table.state_dict()) > 1 or table.max_norm is not None:
        return None
    rows, weight = wide_values(table.embedding_dim), table.weight
    table._parameters["weight"] = rows.expand(weight.shape)
    try:
        found = table(torch.tensor([[3]]))[0, 0]
    finally:
        table._parameters["weight"] = weight
    scale = 1 if type(table) is nn.Embedding else (found[0] / rows[0]).item()
    return scale if found.allclose(rows * scale, 1e-5, 0) else None
