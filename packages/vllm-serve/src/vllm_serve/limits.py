"""Limits on a body, checked before it is parsed, since parsing takes time and memory."""

from collections.abc import Iterable, Iterator
from typing import NoReturn

import numpy as np

from vllm.api import SLICE, Message, VLLMValidationError, checks
from vllm_serve.errors import APIError
from vllm_serve.options import ServiceOptions

CONTAINER_WEIGHT = 16  # What a list or an object counts for, in values.
TOKEN_CHARS = 4  # So many characters count as one id, against --max-request-tokens.

_MARKS = b'[{]}",:'
_OTHER_BYTES = bytes(set(range(256)) - set(_MARKS))
_OPEN, _CLOSE, _QUOTE, _NEXT = 1, 2, 3, 4
_CODES = bytes.maketrans(_MARKS, bytes([_OPEN, _OPEN, _CLOSE, _CLOSE, _QUOTE, _NEXT, _NEXT]))


def check_size(size: int, options: ServiceOptions) -> None:
    if size > (limit := options.max_body_bytes):
        message = f"The request is over {limit} bytes. Send less, or raise --max-body-bytes."
        raise APIError(413, message, type="Content Too Large")


def check_json(body: bytes, options: ServiceOptions) -> None:
    max_depth, max_values = options.max_json_depth, options.max_json_values
    if len(body) <= SLICE:
        brackets = body.count(b"[") + body.count(b"{")  # Those in strings too, as yet.
        if brackets <= max_depth and len(body) + CONTAINER_WEIGHT * brackets <= max_values:
            return
    _check_measures([body], options)


def _check_measures(texts: Iterable[bytes], options: ServiceOptions) -> None:
    """Values add up over the texts. Depth doesn't, and any text may stop short."""
    values = deepest = 0
    for text in texts:
        depth = 0
        for marks in _structure(text):
            opens = marks == _OPEN
            nexts = np.count_nonzero(marks == _NEXT)
            values += int(nexts + CONTAINER_WEIGHT * np.count_nonzero(opens))
            steps = opens.view(np.int8) - (marks == _CLOSE).view(np.int8)
            deepest = max(deepest, depth + int(steps.cumsum(dtype=np.int32).max(initial=0)))
            depth += int(steps.sum())
    if values > options.max_json_values:
        size = f"has {values} values (a list or an object counts as {CONTAINER_WEIGHT})"
        _refuse(size, options.max_json_values, "--max-json-values")
    if deepest > options.max_json_depth:
        _refuse(f"nests {deepest} deep", options.max_json_depth, "--max-json-depth")


def _structure(body: bytes) -> Iterator[np.ndarray]:
    """The codes of the marks outside strings. In slices, so that other threads get their turns."""
    escape, in_string = b"", False
    for start in range(0, len(body), SLICE):
        piece = (escape + body[start : start + SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * piece.endswith(b"\\")
        marks = np.frombuffer(piece.translate(_CODES, _OTHER_BYTES), np.uint8)
        if marks.size:
            quoted = np.logical_xor.accumulate(marks == _QUOTE) ^ in_string
            in_string = quoted[-1]
            yield marks[~quoted]


def check_arguments(messages: Iterable[Message], options: ServiceOptions) -> None:
    """Tool calls' arguments are JSON within a string, which the body's check passed over."""
    given = (call.arguments for message in messages for call in message.tool_calls)
    texts = [arguments for arguments in given if isinstance(arguments, str)]
    size = sum(map(len, texts))
    if size <= options.max_json_values:
        brackets = [text.count("[") + text.count("{") for text in texts]
        few = size + CONTAINER_WEIGHT * sum(brackets) <= options.max_json_values
        if few and max(brackets, default=0) <= options.max_json_depth:
            return
    _check_measures((text.encode(errors="replace") for text in texts), options)


def check_text(name: str, texts: Iterable[str], options: ServiceOptions) -> None:
    """Before they are tokenized. A character may be a token for each of its bytes."""
    check_text_size(name, sum(len(text.encode(errors="replace")) for text in texts), options)


def check_text_size(name: str, size: int, options: ServiceOptions) -> None:
    if size > (limit := options.max_prompt_chars):
        problem = f"has {size} bytes of text in UTF-8, over the limit of {limit}."
        checks.reject(name, f"{problem} Shorten it, or raise --max-prompt-chars.")


def check_count(name: str, size: int, limit: int, what: str, flag: str) -> None:
    if size > limit:
        raise VLLMValidationError(
            f"The request has {size} {what}, over the limit of {limit}. Split it, or raise {flag}.",
            parameter=name,
        )


def _refuse(problem: str, limit: int, flag: str) -> NoReturn:
    message = f"The request's JSON {problem}, over the limit of {limit}."
    raise APIError(400, f"{message} Make it smaller, or raise {flag}.")
