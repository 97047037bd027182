"""Transformers' rotary modules, as tables by position."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm.api import BuildContext, Rope
from vllm_models.fallback.stand_ins import Call

_LENGTH_DEPENDENT = {"dynamic", "longrope"}


class ModuleRope(Rope):
    """The rotation by some `columns` of the cosines and sines that a rotary module gives."""

    def __init__(self, module: Any, call: Call, columns: slice, interleaved: bool) -> None:
        self._module, self._arguments = module, (call.args, call.options)
        self.columns, self.interleaved = columns, interleaved
        self.dim = 2 * call.result[0][..., columns].shape[-1]
        self.key = id(call), columns.stop, columns.step

    @classmethod
    def candidates(cls, module: Any, call: Call) -> Iterator["ModuleRope"]:
        """None if its angles depend on more than one position, as with M-RoPE or long contexts."""
        given = [x for x in tree_leaves([call.args, call.options]) if isinstance(x, Tensor)]
        positions = [x.ndim for x in given if not x.is_floating_point()]
        if positions != [2] or call.result[0].ndim != 3 or hasattr(module, "tabled"):
            return
        if hasattr(module, "mrope_section") or module.state_dict():  # That isn't loaded yet.
            return
        for columns in slice(call.result[0].shape[2] // 2), slice(0, None, 2), slice(None):
            yield cls(module, call, columns, interleaved=False)
            yield cls(module, call, columns, interleaved=True)

    def table(self, length: int, device: torch.device) -> Tensor:
        positions = torch.arange(length, device=device)[None]
        like = positions.new_empty(1, length, 0, dtype=torch.float32)
        args, options = tree_map_only(
            Tensor, lambda x: like if x.is_floating_point() else positions, self._arguments
        )
        return torch.cat([x[0, :, self.columns] for x in self._module(*args, **options)], dim=1)


class TabledRope:
    """For a module whose frequencies depend on the longest position in a step.

    Until `bind`, it is unscaled. Then it reads tables, which it has filled itself.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._kinds = module, module.rope_type
        module.tabled = True
        by_layer_type = isinstance(self._kinds, dict)
        self._layer_types = list(self._kinds) if by_layer_type else [None]
        module.rope_type = dict.fromkeys(self._kinds, "default") if by_layer_type else "default"

    @staticmethod
    def suits(module: Any) -> bool:
        kinds = getattr(module, "rope_type", None)
        return not _LENGTH_DEPENDENT.isdisjoint(
            kinds.values() if isinstance(kinds, dict) else [kinds]
        )

    def bind(self, context: BuildContext) -> None:
        module = self._module
        module.rope_type = self._kinds
        self._tables = {
            layer_type: context.rope_tables.add(
                partial(self._tabulate, context, layer_type), module.config, layer_type
            )
            for layer_type in self._layer_types
        }
        module.forward = self._look_up

    def _tabulate(self, context: BuildContext, layer_type: str | None, length: int) -> Tensor:
        """[length, results, ...]: cosines and sines, or for some models one complex tensor."""
        like, positions = torch.empty(0, dtype=context.dtype), torch.arange(length)[None]
        results = self._module(like, positions, *[layer_type] * bool(layer_type))
        results = [results] if isinstance(results, Tensor) else results
        return torch.stack([each[0] for each in results], dim=1).to(context.platform.device)

    def _look_up(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        results = self._tables[layer_type][position_ids].unbind(2)
        return results if len(results) > 1 else results[0]
