"""Transformers' rotary modules whose frequencies depend on the longest position in a step."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm.api import BuildContext

_LENGTH_DEPENDENT = {"dynamic", "longrope"}


class TabledRope:
    """Until `bind`, the module is unscaled. Then it reads tables, which it has filled itself."""

    def __init__(self, module: Any) -> None:
        self._module, self._kinds = module, module.rope_type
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
