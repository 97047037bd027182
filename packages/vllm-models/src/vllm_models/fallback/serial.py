"""One request at a time, on the model's own attention and its own cache."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from vllm.api import Batch
from vllm_models.fallback.mixers import UnsuitableError
from vllm_models.fallback.stand_ins import agree

_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"
_CHUNK = 256  # Bounds the memory of eager attention's scores.
_FIRST_CHUNK = 1024  # Where only single tokens may follow it.
_SCORE_BYTES = 10  # A score, its sum with the mask, and its softmax in float32 and then narrower.
_TOKENS = 13  # A count that a model is unlikely to have of anything else.
_PIECES = {_CHUNK: (7, 1, 4, 1), 1: (10, 1, 1, 1)}  # What each stride is tried on.


class Serial:
    """`stride` is the most tokens that the model's cache takes at once. With 0, it keeps none."""

    def __init__(self, model: Any) -> None:
        """Tries the model on its stand-ins, and refuses one that is no causal language model."""
        self._model, self._tokens, self._cache = model, list[int](), dict[str, Any]()
        self._device = torch.device("cpu")
        self._narrows = "logits_to_keep" in inspect.signature(model.forward).parameters
        ids, self.stride = list(range(3, 3 + _TOKENS)), 0
        with _PositionTables() as tables:
            expected = self._run(ids, len(ids))
        self.positions = min(tables.lengths, default=None)  # The most that it has learned.
        for length in 5, len(ids) - 1:
            if not agree(expected[:length], self._run(ids[:length], length)):
                raise UnsuitableError("a token's logits depend on later tokens")
        self.stride = next((each for each in _PIECES if self._continues(each, ids, expected)), 0)
        sizes = []
        for length in 5, len(ids):
            self._advance(0, ids[:length], 1)
            sizes.append(_values_in(self._cache))
        self._token_values = max(sizes[1] - sizes[0], 0) // (len(ids) - 5)
        self._tokens, self._cache = [], {}

    def _continues(self, stride: int, ids: list[int], expected: Tensor) -> bool:
        self.stride, found, start = stride, [], 0
        try:
            for count in _PIECES[stride]:
                found.append(self._advance(start, ids[start : start + count], count))
                start += count
        except Exception:  # Each model's cache fails in a way of its own.
            return False
        return bool(self._cache) and agree(expected, torch.cat(found))

    def logits(self, batch: Batch) -> Tensor:
        self._device, ids = batch.token_ids.device, batch.token_ids.tolist()
        batch.narrowed = batch.logits_indices is not None
        return self._advance(int(batch.positions[0]), ids, 1 if batch.narrowed else len(ids))

    def token_bytes(self, dtype: torch.dtype, length: int) -> int:
        """For each token of a sequence: its part of the cache, and of eager attention's scores."""
        heads = getattr(self._model.config.get_text_config(), "num_attention_heads", 0)
        queries = {0: length, 1: _FIRST_CHUNK}.get(self.stride, self.stride)
        return self._token_values * dtype.itemsize + heads * min(queries, length) * _SCORE_BYTES

    def _advance(self, start: int, ids: list[int], wanted: int) -> Tensor:
        """The logits of the last `wanted` of `ids`, which replace the tokens from `start` on."""
        done = start if start == len(self._tokens) and self._cache else 0
        self._tokens[start:], self._cache = ids, self._cache if done else {}
        end, results = len(self._tokens), list[Tensor]()
        while done < end:
            count = self.stride if done else _FIRST_CHUNK if self.stride == 1 else self.stride
            stop = min(done + (count or end), end)
            kept = min(stop - done, stop - (end - wanted))
            logits = self._run(self._tokens[done:stop], max(kept, 1))
            results, done = results + [logits] * (kept > 0), stop
        return results[0] if len(results) == 1 else torch.cat(results)

    def _run(self, ids: list[int], wanted: int) -> Tensor:
        options = self._cache | ({"logits_to_keep": wanted} if self._narrows else {})
        tokens = torch.tensor([ids], device=self._device)
        result = self._model(input_ids=tokens, use_cache=bool(self.stride), **options)
        if self.stride:
            name = next((name for name in _CACHE_NAMES if name in result), None)
            self._cache = {name: result[name]} if name else {}
        return result.logits[0, -wanted:]


def _values_in(held: Any) -> int:
    """In the tensors of a cache, whatever its class."""
    if isinstance(held, Tensor):
        return held.numel()
    parts = vars(held) if hasattr(held, "__dict__") and not callable(held) else held
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    return sum(map(_values_in, parts)) if isinstance(parts, list | tuple) else 0


class _PositionTables(TorchDispatchMode):
    """Finds the tables that are read at consecutive rows, other than those of the tokens' ids."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: list[int] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.embedding.default, torch.ops.aten.index.Tensor):
            rows = args[1] if isinstance(args[1], Tensor) else args[1][0]
            found = [] if rows is None or len(args[0]) <= _TOKENS else rows.flatten().tolist()
            if found and found[0] < 3 and found == list(range(found[0], found[0] + _TOKENS)):
                self.lengths.append(len(args[0]) - found[0])
        return op(*args, **kwargs or {})
