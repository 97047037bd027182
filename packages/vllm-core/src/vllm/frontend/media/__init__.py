"""From what a request gives as an image, a video or a sound, to pixels and samples."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

_DIMENSIONS = {"image": 3, "video": 4}  # Of one item's array.


def split_items(modality: str, given: Any) -> list[Any]:
    """`multi_modal_data` has one item of a modality, or several."""
    if not isinstance(given, list | tuple):
        stacked = modality in _DIMENSIONS and getattr(given, "ndim", 0) > _DIMENSIONS[modality]
        return list(given) if stacked else [given]
    if not given:
        return []
    if modality == "audio" and isinstance(given[-1], Real):  # Samples, or samples and their rate.
        return [given]
    if modality == "video" and (isinstance(given[-1], Mapping) or _is_frame(given[0])):
        return [given]
    return list(given)


def _is_frame(given: Any) -> bool:
    return getattr(given, "ndim", 0) == 3 or hasattr(given, "getbands")
