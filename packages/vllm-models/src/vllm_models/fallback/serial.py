"""One request at a time, on the model's own attention and its own cache."""

import inspect
from collections.abc import Iterator
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from vllm.api import Batch
from vllm_models.fallback.mixers import UnsuitableError
from vllm_models.fallback.stand_ins import agree

_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"
_CHUNK = 256  # Bounds the memory of eager attention's scores.
_SCORE_BYTES = 10  # A score, its sum with the mask, and its softmax in float32 and then narrower.
_TOKENS = 13  # A count that a model is unlikely to have of anything else.


class CacheUse(Enum):
    """From the most freely, each with the runs of tokens that it is tried on."""

    CHUNKS = 7, 1, 4, 1
    PROMPT_THEN_TOKENS = 10, 1, 1, 1  # As `generate` does.
    NONE = ()


class Serial:
    def __init__(self, model: Any) -> None:
        """Tries the model on its stand-ins, and refuses one that is no causal language model."""
        self._model, self._tokens, self._cache = model, list[int](), dict[str, Any]()
        self._device, self.cache_use = torch.device("cpu"), CacheUse.NONE
        self._narrows = "logits_to_keep" in inspect.signature(model.forward).parameters
        ids = list(range(3, 3 + _TOKENS))
        with _PositionTables() as tables:
            expected = self._run(ids, len(ids))
        self.positions = min(tables.lengths, default=None)  # The most that it has learned.
        for length in 5, len(ids) - 1:
            if not agree(expected[:length], self._run(ids[:length], length)):
                raise UnsuitableError("a token's logits depend on later tokens")
        usable = (use for use in CacheUse if use.value and self._continues(use, ids, expected))
        self.cache_use = next(usable, CacheUse.NONE)
        self._cache, sizes = {}, []
        for length in 5, len(ids):
            self._advance(0, ids[:length], 1, in_prompt=True)
            sizes.append(sum(x.numel() for x in _parts(self._cache) if isinstance(x, Tensor)))
        self._token_values = max(sizes[1] - sizes[0], 0) // (len(ids) - 5)
        self._tokens, self._cache = [], {}

    def _continues(self, use: CacheUse, ids: list[int], expected: Tensor) -> bool:
        self.cache_use, found, start = use, [], 0
        try:
            for count in use.value:
                found.append(self._advance(start, ids[start : start + count], count, not start))
                start += count
        except Exception:  # Each model's cache fails in a way of its own.
            return False
        # A cache of its own may take its first call for the prompt, which shows only much later.
        own = any(type(x).__module__ == type(self._model).__module__ for x in _parts(self._cache))
        if not self._cache or (own and use is CacheUse.CHUNKS):
            return False
        return agree(expected, torch.cat(found))

    def logits(self, batch: Batch) -> Tensor:
        self._device, ids = batch.token_ids.device, batch.token_ids.tolist()
        batch.narrowed = batch.logits_indices is not None
        wanted = 1 if batch.narrowed else len(ids)
        return self._advance(int(batch.positions[0]), ids, wanted, any(batch.in_prompt))

    def token_bytes(self, dtype: torch.dtype, length: int) -> int:
        """For each token of a sequence: its part of the cache, and of eager attention's scores."""
        heads = getattr(self._model.config.get_text_config(), "num_attention_heads", 0)
        queries = min(_CHUNK, length) if self.cache_use is CacheUse.CHUNKS else length
        return self._token_values * dtype.itemsize + heads * queries * _SCORE_BYTES

    def _advance(self, start: int, ids: list[int], wanted: int, in_prompt: bool) -> Tensor:
        """The logits of the last `wanted` of `ids`, which replace the tokens from `start` on."""
        chunks = self.cache_use is CacheUse.CHUNKS
        if start != len(self._tokens) or (in_prompt and not chunks):
            self._cache = {}
        self._tokens[start:] = ids
        end, results = len(self._tokens), []
        for first in range(start if self._cache else 0, end, step := _CHUNK if chunks else end):
            run = self._tokens[first : first + step]
            kept = min(len(run), first + len(run) - (end - wanted))
            logits = self._run(run, max(kept, 1))
            results += [logits] if kept > 0 else []
        return results[0] if len(results) == 1 else torch.cat(results)

    def _run(self, ids: list[int], wanted: int) -> Tensor:
        options = self._cache | ({"logits_to_keep": wanted} if self._narrows else {})
        tokens, caches = (
            torch.tensor([ids], device=self._device),
            self.cache_use is not CacheUse.NONE,
        )
        result = self._model(input_ids=tokens, use_cache=caches, **options)
        if caches:
            name = next((name for name in _CACHE_NAMES if name in result), None)
            self._cache = {name: result[name]} if name else {}
        return result.logits[0, -wanted:]


def _parts(held: Any) -> Iterator[Any]:
    """A cache and all that it holds, whatever its class."""
    yield held
    inner = vars(held) if hasattr(held, "__dict__") and not callable(held) else held
    inner = list(inner.values()) if isinstance(inner, dict) else inner
    for each in inner if isinstance(inner, list | tuple) else ():
        yield from _parts(each)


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
