"""This engine's layers, in the places of Transformers' modules.

Until they have weights, they give cheap results of the right shape, for the probe.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from vllm.api import BuildContext, Experts, Layer, Linear


class AnyLinear(Linear):
    def __init__(self, original: Any) -> None:
        transposed = isinstance(original, Conv1D)
        inputs, outputs = original.weight.shape if transposed else original.weight.shape[::-1]
        super().__init__(inputs, outputs, original.bias is not None, transposed=transposed)
        self.original = [original]  # In a list, so that it is no submodule.
        self.was_read = False

    def __getattr__(self, name: str) -> Any:
        """A model that reads a module's tensors itself gets that module back after the probe."""
        if name not in ("weight", "bias"):
            return super().__getattr__(name)
        self.was_read, meta = True, getattr(self.original[0], name)
        return None if meta is None else stand_in(meta)

    def forward(self, x: Tensor) -> Tensor:
        if not hasattr(self, "weights"):
            return x[..., torch.arange(self.outputs) % self.in_features].sin()
        rows = x.reshape(-1, self.in_features).to(self.dtype)
        return super().forward(rows).to(x.dtype).unflatten(0, x.shape[:-1])

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        self.dtype = context.dtype


class AnyHead(AnyLinear):
    role = "head"


class AnyExperts(Experts):
    def forward(self, x: Tensor, ids: Tensor, topk_weights: Tensor, addend: None = None) -> Tensor:  # type: ignore[override]
        if not hasattr(self, "weights"):
            return x.sin()
        return super().forward(x, ids.int(), topk_weights.float())


def replace_products(model: Any, expert_names: Sequence[str], kept: Collection[nn.Module]) -> None:
    """A weight that modules share stays with them, as does an expert unlike ours."""
    uses = [id(each) for _, each in model.named_parameters(remove_duplicate=False)]
    for name, module in list(model.named_modules()):
        if module in kept:
            continue
        if type(module) in (nn.Linear, Conv1D) and uses.count(id(module.weight)) == 1:
            kind = AnyHead if module is model.get_output_embeddings() else AnyLinear
            model.set_submodule(name, kind(module))
        elif len(expert_names) == 3 and _is_plain_mixture(module):
            count, size, inner = module.down_proj.shape
            sizes = count, module.config.num_experts_per_tok, size, inner
            gate, up, down = expert_names
            model.set_submodule(name, AnyExperts(*sizes, "silu", (gate, up, down)))


def restore_read_products(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, AnyLinear) and module.was_read:
            model.set_submodule(name, module.original[0])


def stand_in(meta: Tensor) -> Tensor:
    """Values in its shape. Their rows overlap in memory, so that they take next to none."""
    values = (torch.arange(sum(meta.shape) + 1.0) ** 2).sin()
    values = 1 + values / 2 if meta.ndim < 2 else values / meta.shape[-1] ** 0.5
    return values.as_strided(meta.shape, [1] * meta.ndim)


def _is_plain_mixture(module: Any) -> bool:
    """By the marks of Transformers' `use_experts_implementation`."""
    if not getattr(module, "has_gate", False) or module.is_transposed:
        return False
    if {name for name, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return False
    x = torch.linspace(-50, 50, 2 * module.down_proj.shape[2])[None]
    gate, up = x.chunk(2, dim=1)
    return module._apply_gate(x).allclose(nn.functional.silu(gate) * up)


def unreplaced(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each parameter's path, module, name and value."""
    for path, parameter in list(model.named_parameters(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        yield path, model.get_submodule(owner), name, parameter


class Remainder(Layer):
    """Allocates the parameters that stayed with Transformers' modules."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = [model]  # In a list, so that it is no submodule.

    def bind(self, context: BuildContext, name: str) -> None:
        (model,) = self._model
        wide = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        firsts: dict[int, tuple[str, nn.Parameter]] = {}  # Of the parameters that are tied.
        for path, module, kind, meta in list(unreplaced(model)):
            if (first := firsts.get(id(meta))) and context.slots.tie(path, first[0]):
                del context.slots.by_name[path]
                parameter = first[1]
            else:
                dtype = torch.float32 if any(re.search(each, path) for each in wide) else None
                room = context.allocate(tuple(meta.shape), dtype)
                context.expect(path, room, is_gain=meta.ndim == 1 and kind == "weight")
                parameter = nn.Parameter(room, requires_grad=False)
                firsts.setdefault(id(meta), (path, parameter))
            setattr(module, kind, parameter)
