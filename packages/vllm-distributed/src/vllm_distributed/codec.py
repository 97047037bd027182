"""Calls and results as MessagePack, for another machine. Unlike a pickle, it can run no code."""

import dataclasses
import sys
from typing import Any

import msgspec
import numpy as np
import torch

from vllm.api import exceptions
from vllm_distributed.worker import RankError

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# The modules whose records, which are dataclasses and named tuples, are only data.
_RECORDS = "vllm.types.", "vllm.cache.", "vllm.scheduler.plan.", "vllm_distributed.worker."


def encode(value: Any) -> bytes:
    return msgspec.msgpack.encode(_pack(value))


def decode(message: bytes | bytearray) -> Any:
    return _unpack(msgspec.msgpack.decode(message))


def _pack(value: Any) -> Any:
    """All but plain values, and lists of those, become `{kind: contents}`."""
    kind = type(value)
    if kind in _PLAIN or (kind is list and _PLAIN.issuperset(map(type, value))):
        return value
    if kind in _COLLECTIONS.values():
        return {kind.__name__: list(map(_pack, value))}
    if isinstance(value, dict):
        return {"dict": [_pack(list(value)), _pack(list(value.values()))]}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.name, value.shape, value.tobytes()]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        return {"tensor": [_pack(value.dtype), tuple(value.shape), raw]}
    if isinstance(value, Exception):
        return {"error": [kind.__name__, str(value)]}
    if (name := f"{kind.__module__}.{kind.__name__}").startswith(_RECORDS):
        names = getattr(kind, "_fields", None) or [x.name for x in dataclasses.fields(kind)]
        return {name: {field: _pack(getattr(value, field)) for field in names}}
    raise TypeError(f"A {name} can't be sent to another machine.")


def _unpack(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(_unpack, contents))
    match kind, contents:
        case "dict", [keys, values]:
            return dict(zip(_unpack(keys), _unpack(values), strict=True))
        case "array", [dtype, shape, raw]:
            return np.frombuffer(bytearray(raw), dtype).reshape(shape)
        case "dtype", name if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case "tensor", [dtype, shape, raw]:
            as_bytes = torch.from_numpy(np.frombuffer(bytearray(raw), np.uint8))
            return (as_bytes.view(_unpack(dtype)) if raw else as_bytes.to(_unpack(dtype))).view(
                shape
            )
        case "error", [name, message]:
            return _error(name, message)
    module, _, name = kind.rpartition(".")
    record = vars(sys.modules.get(module, sys)).get(name)
    is_record = dataclasses.is_dataclass(record) or hasattr(record, "_fields")
    if not (kind.startswith(_RECORDS) and isinstance(record, type) and is_record):
        raise ValueError(f"Another machine has sent a {kind!r:.100}, which is unknown here.")
    if record.__module__ != module:
        raise ValueError(f"Another machine has sent a {kind!r:.100}, which is no record.")
    return record(**{field: _unpack(each) for field, each in contents.items()})


def _error(name: str, message: str) -> Exception:
    """Ours keep their class."""
    kind = {"ValueError": ValueError, "RankError": RankError, **vars(exceptions)}.get(name)
    if isinstance(kind, type) and issubclass(kind, Exception):
        error = kind.__new__(kind)
        error.args = (message,)
        return error
    return RuntimeError(f"{name}: {message}")
