"""What PEFT saves besides A and B: whole modules, copies of the base's, and trainable tokens."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vllm import checks
from vllm.config import ModelConfig
from vllm.exceptions import CheckpointError
from vllm.plugins.kinds import WEIGHT_LOADERS
from vllm.types.adapters import AdapterTargets, Replacement
from vllm.weights.slots import Slots, is_copy

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)"
    r"(?:(?:\.base_layer)?\.(?P<kind>weight|bias)|\.token_adapter\.trainable_tokens_delta)"
)


def read_replacements(
    stored: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    targets: AdapterTargets,
    model: ModelConfig,
) -> dict[str, Replacement]:
    """By module. A module whose tensors all equal the base's needs none."""
    loader = WEIGHT_LOADERS.load(model.load_format)(model)
    base = Slots(targets.renames, (), peek=loader.peek)
    listed = checks.items("modules_to_save", settings.get("modules_to_save") or ())
    modules: dict[str, dict[str, Tensor]] = {}
    stored_names, tokens = {}, {}
    for key, tensor in stored.items():
        if (match := _KEY.fullmatch(key)) is None:
            raise CheckpointError(f"It holds {key:.200}, which is no LoRA matrix or weight.")
        module = base.renamed(f"{match['module']}.weight").removesuffix(".weight")
        stored_names[module] = match["module"]
        if match["kind"]:
            modules.setdefault(module, {})[match["kind"]] = tensor
        else:
            tokens[module] = _trained_tokens(settings, match["module"], tensor, targets, module)
    for name in listed:
        if any(f".{x}".endswith(f".{name}") for x in targets.replaceable.keys() - modules.keys()):
            raise CheckpointError(f"Its modules_to_save has {name!r:.100}, but its weights don't.")

    found = {
        module: _whole(stored_names[module], tensors, targets.replaceable.get(module))
        for module, tensors in modules.items()
        if not all(_is_the_bases(base, targets, module, *each) for each in tensors.items())
    }
    for head, embedding in targets.tied.items():  # In PEFT they are one tensor, unless wrapped.
        for source, other in (embedding, head), (head, embedding):
            wrapped = stored_names.get(source, "").endswith(tuple(map(str, listed)))
            shared = not wrapped or settings.get("ensure_weight_tying")
            if shared and source in found and other not in modules:
                found[other] = found[source]
        if embedding in tokens:
            tokens.setdefault(head, tokens[embedding])
    for module, trained in tokens.items():
        if (whole := found.get(module)) is not None and trained.token_ids is not None:
            rows = trained.weight.to(whole.weight.dtype)
            trained = whole._replace(weight=whole.weight.index_copy(0, trained.token_ids, rows))
        found[module] = trained
    return found


def _is_the_bases(
    base: Slots, targets: AdapterTargets, module: str, kind: str, tensor: Tensor
) -> bool:
    original = base.peek(f"{targets.tied.get(module, module)}.{kind}")
    return original is not None and is_copy(tensor, original)


def _whole(
    stored_name: str, tensors: dict[str, Tensor], shapes: Mapping[str, tuple[int, ...]] | None
) -> Replacement:
    if shapes is None:
        raise CheckpointError(
            f"It has its own {' and '.join(tensors)} for {stored_name:.200}, which this model "
            "lacks or can't replace. Merge it into the base."
        )
    if (own := {kind: tuple(tensor.shape) for kind, tensor in tensors.items()}) != shapes:
        raise CheckpointError(
            f"Its {stored_name} has the shapes {own}, where this model needs {shapes}. If it adds "
            "tokens, merge it into the base."
        )
    return Replacement(tensors["weight"], tensors.get("bias"))


def _trained_tokens(
    settings: Mapping[str, Any],
    stored_name: str,
    rows: Tensor,
    targets: AdapterTargets,
    module: str,
) -> Replacement:
    """PEFT calls them deltas, but they replace the tokens' rows."""
    shapes = targets.replaceable.get(module, {})
    if shapes.keys() != {"weight"} or len(shapes["weight"]) != 2:
        raise CheckpointError(
            f"It trains tokens of {stored_name:.200}, which this model can't adapt."
        )
    name, (count, size) = "trainable_token_indices", shapes["weight"]
    given = settings.get(name)
    if isinstance(given, Mapping):
        given = next((ids for key, ids in given.items() if stored_name.endswith(key)), None)
    ids = [checks.integer(name, each, 0, count - 1) for each in checks.items(name, given)]
    if not ids or rows.shape != (len(ids), size):
        raise CheckpointError(
            f"Its tokens of {stored_name} have the shape {tuple(rows.shape)}, where this model and "
            f"its {name} need {(len(ids), size)}."
        )
    return Replacement(rows, token_ids=torch.tensor(ids))
