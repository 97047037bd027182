"""Puts each item's tokens in place of its placeholder, and finds the runs that features fill."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from vllm.exceptions import VLLMValidationError
from vllm.frontend.prompts import Retokenize
from vllm.layers.processor import InputProcessor
from vllm.types.encoder_input import EncoderInput


class Item(NamedTuple):
    """An image, a video or a sound."""

    token_ids: list[int]
    inputs: list[tuple[EncoderInput, int]]  # Yet to be placed, each with its number of features.
    # So many of its first and last tokens are plain text, which may merge with the text beside it.
    leading: int
    trailing: int

    @property
    def core(self) -> list[int]:
        return self.token_ids[self.leading : len(self.token_ids) - self.trailing]


Items = Mapping[InputProcessor, list[Item]]


def check_placeholders(ids: list[int], processor: InputProcessor, items: int) -> None:
    """What can be refused before any item is decoded."""
    found = max(len(_starts(ids, processor.replaced_ids)), ids.count(processor.token_id))
    if found < items:
        _miscounted(processor, found, items)


def expand(
    ids: list[int], items: Items, tokenizer: Any, retokenize: Retokenize | None
) -> list[int]:
    for processor, listed in items.items():
        if not _is_expanded(ids, processor, listed):
            found = len(_starts(ids, processor.replaced_ids))
            if found != len(listed):
                _miscounted(processor, found, len(listed))
    items = {key: listed for key, listed in items.items() if not _is_expanded(ids, key, listed)}
    has_text = any(item.leading or item.trailing for listed in items.values() for item in listed)
    merged = _with_edges(retokenize, items, tokenizer) if has_text and retokenize else None
    ids = merged or ids
    edits = [
        (start, len(processor.replaced_ids), item.core if merged else item.token_ids)
        for processor, listed in items.items()
        for start, item in zip(_starts(ids, processor.replaced_ids), listed, strict=True)
    ]
    expanded, done = [], 0
    for start, length, tokens in sorted(edits):
        expanded += ids[done:start] + tokens
        done = start + length
    return expanded + ids[done:]


def place(ids: list[int], items: Items) -> tuple[EncoderInput, ...]:
    """The inputs of a prompt that has all of its items' tokens."""
    tokens, placed = np.array(ids), []
    for processor, listed in items.items():
        positions = np.flatnonzero(tokens == processor.token_id)
        inputs = [each for item in listed for each in item.inputs]
        if extra := len(positions) - sum(count for _, count in inputs):
            _miscounted(processor, len(listed) + extra, len(listed))
        for each, count in inputs:
            own, positions = positions[:count], positions[count:]
            runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
            placed.append(replace(each, runs=tuple((int(x[0]), int(x[-1]) + 1) for x in runs)))
    return tuple(sorted(placed, key=lambda each: each.start))


def _with_edges(retokenize: Retokenize, items: Items, tokenizer: Any) -> list[int] | None:
    """The prompt's ids, with its items' plain text around their placeholders, as one text."""
    text = retokenize.text
    for processor, listed in items.items():
        mark = "".join(tokenizer.decode([token]) for token in processor.replaced_ids)
        text, *following = text.split(mark)
        if len(following) != len(listed):
            return None
        for item, after in zip(listed, following, strict=True):
            leading = tokenizer.decode(item.token_ids[: item.leading])
            trailing = tokenizer.decode(item.token_ids[len(item.token_ids) - item.trailing :])
            text += leading + mark + trailing + after
    return retokenize.encode(text)


def _is_expanded(ids: list[int], processor: InputProcessor, items: list[Item]) -> bool:
    token = processor.token_id
    if ids.count(token) != sum(item.token_ids.count(token) for item in items):
        return False
    done = 0
    for item in items:
        core = item.core
        start = ids.index(token, done) - core.index(token)
        if start < done or ids[start : start + len(core)] != core:
            return False
        done = start + len(core)
    return True


def _starts(ids: list[int], wanted: Sequence[int]) -> list[int]:
    wanted, first = list(wanted), wanted[0]
    if first not in ids:
        return []
    return [i for i, x in enumerate(ids) if x == first and ids[i : i + len(wanted)] == wanted]


def _miscounted(processor: InputProcessor, found: int, items: int) -> NoReturn:
    modality, tokens = processor.modality, " ".join(map(str, processor.replaced_ids))
    raise VLLMValidationError(
        f"The prompt has {found} {modality} placeholder(s) (token {tokens}) and {items} "
        f"{modality}(s). Give one placeholder for each {modality}.",
        parameter="multi_modal_data",
    )
