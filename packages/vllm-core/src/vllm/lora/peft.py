"""Reading the folders that PEFT saves."""

import json
import math
import re
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm import checks
from vllm.config import EngineConfig
from vllm.config.hub import ModelFiles
from vllm.exceptions import CheckpointError
from vllm.lora.saved_modules import read_replacements
from vllm.types.adapters import Adapter, AdapterTargets
from vllm.weights.files import PickleLoader, SafetensorsLoader
from vllm.weights.slots import Slots

_CONFIG = "adapter_config.json"
_LOADERS = {"adapter_model.safetensors": SafetensorsLoader, "adapter_model.bin": PickleLoader}
_LORA_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# Options that are built, or that matter only in training. Any other must be off.
_KNOWN = {
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "bias",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "revision",
    "auto_mapping",
    "base_model_name_or_path",
    "task_type",
    "inference_mode",
    "peft_version",
    "lora_dropout",
    "fan_in_fan_out",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "init_lora_weights",
    "eva_config",
    "loftq_config",
    "merge_weights",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
}
# The others rewrite the base's weights as the adapter is loaded.
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal"


def find_files(path: str, config: EngineConfig) -> tuple[Path, Path]:
    """Its config and its weights."""
    files = ModelFiles(path, None, config.model_config.download_dir)
    if (settings := files.find(_CONFIG)) is None:
        raise CheckpointError(f"It has no {_CONFIG}.")
    if (weights := next(filter(None, map(files.find, _LOADERS)), None)) is None:
        raise CheckpointError(f"It has no {' or '.join(_LOADERS)}.")
    return settings, weights


def read_adapter(
    name: str, files: tuple[Path, Path], targets: AdapterTargets, config: EngineConfig
) -> Adapter:
    """Raises a `ValueError` that says what is wrong with it."""
    assert config.lora_config is not None
    settings, dtype = _settings(files[0]), config.model_config.dtype
    stored = _LOADERS[files[1].name](config.model_config).map_file(files[1])
    if not stored:
        raise CheckpointError("It holds no weights.")
    rename, identity, matrices = Slots(targets.renames, ()).renamed, sha256(), {}
    for stored_name, (lora_a, lora_b) in sorted(_pairs(stored).items()):
        module = rename(f"{stored_name}.weight").removesuffix(".weight")
        if module not in targets.sizes:
            raise CheckpointError(
                f"It changes {stored_name}, which this model lacks or can't adapt. Check that it "
                "was made for this model."
            )
        inputs, outputs = targets.sizes[module]
        rank = checks.integer("r", _for_module(settings, "rank_pattern", "r", stored_name), 1)
        if (lora_a.shape, lora_b.shape) != ((rank, inputs), (outputs, rank)):
            raise CheckpointError(
                f"Its {stored_name} has the shapes {tuple(lora_a.shape)} and "
                f"{tuple(lora_b.shape)}, where this model and its rank need {(rank, inputs)} and "
                f"{(outputs, rank)}. Check that it was made for this model."
            )
        if rank > (limit := config.lora_config.max_lora_rank):
            raise CheckpointError(f"Its rank is {rank}, and max_lora_rank is {limit}. Raise that.")
        alpha = _for_module(settings, "alpha_pattern", "lora_alpha", stored_name)
        scale = checks.number("lora_alpha", alpha)
        scale /= math.sqrt(rank) if settings.get("use_rslora") else rank
        matrices[module] = lora_a.to(dtype, copy=True), (lora_b.float() * scale).to(dtype)
        identity.update(f"{module} {rank}".encode())
        identity.update(_digest(stored_name, matrices[module]))
    others = {key: tensor for key, tensor in stored.items() if not _LORA_KEY.fullmatch(key)}
    replacements = read_replacements(others, settings, targets, config.model_config)
    for module, own in sorted(replacements.items()):
        bias = None if own.bias is None else own.bias.to(dtype, copy=True)
        replacements[module] = own._replace(weight=own.weight.to(dtype, copy=True), bias=bias)
        identity.update(f"{module} whole".encode() + _digest(module, replacements[module]))
    return Adapter(name, identity.digest(), matrices, replacements)


def _digest(module: str, tensors: Iterable[Tensor | None]) -> bytes:
    """A hash of tensors, which must be finite."""
    digest = sha256()
    for tensor in (each for each in tensors if each is not None):
        if not tensor.isfinite().all():
            raise CheckpointError(f"Its {module} has values that aren't finite in {tensor.dtype}.")
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def _settings(path: Path) -> dict[str, Any]:
    try:
        given = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"Its {_CONFIG} is not JSON: {error}.") from None
    settings = {"r": 8, "lora_alpha": 8, **checks.mapping(_CONFIG, given)}
    plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_INITS}
    for key, value in settings.items():
        if value and (key not in _KNOWN or value not in plain.get(key, [value])):
            raise CheckpointError(f"It sets {key} to {value!r:.100}, which is not supported.")
    return settings


def _pairs(stored: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    halves: dict[str, dict[str, Tensor]] = {}
    for key, tensor in stored.items():
        if match := _LORA_KEY.fullmatch(key):
            halves.setdefault(match[1], {})[match[2] or match[3]] = tensor
    if lone := [module for module, pair in halves.items() if len(pair) < 2]:
        raise CheckpointError(f"It has only one of lora_A and lora_B for {lone[0]:.200}.")
    return {module: (pair["A"], pair["B"]) for module, pair in halves.items()}


def _for_module(settings: dict[str, Any], patterns: str, usual: str, module: str) -> Any:
    """The value of the first pattern that matches the end of the module's name."""
    for pattern, value in checks.mapping(patterns, settings.get(patterns) or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error:
            checks.refuse(patterns, pattern, "keyed by regular expressions")
    return settings[usual]
