"""Checks on what a trainer says of a weight transfer. The fields are upstream's."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from vllm import checks
from vllm.weights.transfer import TensorSpec

# A transfer goes a tensor at a time, so these change nothing.
_PACKING = "packed", "packed_buffer_size_bytes", "packed_num_buffers"
_LISTS = "names", "dtype_names", "shapes"
_DTYPES = {
    name: dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and name.startswith(("bfloat", "float", "int", "uint"))
}


def read_init_info(request: Any, ranks: int) -> tuple[str, int, int, int, bool]:
    """The arguments of `RankControl.connect`, for an engine with so many `ranks` in all."""
    known = "master_address", "master_port", "rank_offset", "world_size", *_PACKING
    info = _fields("init_info", request, known)
    offset = checks.integer("rank_offset", info.get("rank_offset", 1), 1, 2**16)
    return (
        checks.text("master_address", info.get("master_address")),
        checks.integer("master_port", info.get("master_port"), 1, 2**16 - 1),
        offset,
        checks.integer("world_size", info.get("world_size"), offset + ranks, 2**17),
        checks.boolean("packed", info.get("packed", False)),
    )


def read_update_info(request: Any) -> dict[str, TensorSpec]:
    info = _fields("update_info", request, (*_LISTS, *_PACKING))
    names, dtypes, shapes = (checks.items(field, info.get(field)) for field in _LISTS)
    if not len(names) == len(dtypes) == len(shapes):
        checks.reject("names", "must be as long as dtype_names and shapes.")
    specs = {}
    for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
        if checks.text("names", name) in specs:
            checks.reject("names", f"has {name!r:.200} twice.")
        if checks.text("dtype_names", dtype) not in _DTYPES:
            checks.refuse("dtype_names", dtype, "the names of dtypes, such as bfloat16")
        sizes = (checks.integer("shapes", size, 0) for size in checks.items("shapes", shape))
        specs[name] = TensorSpec(_DTYPES[dtype], tuple(sizes))
    return specs


def _fields(name: str, request: Any, known: Collection[str]) -> Mapping[str, Any]:
    """Handles to another process's memory are refused here, since they come as pickles."""
    given = request.get(name) if isinstance(request, Mapping) else getattr(request, name, None)
    info = checks.mapping(name, given)
    for field, value in info.items():
        if field not in known and value:
            checks.reject(name, f"has {field!r:.100}, and may have only {', '.join(known)}.")
    return info
