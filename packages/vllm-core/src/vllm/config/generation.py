"""What a model's generation_config.json asks for."""

import logging
from typing import Any

from vllm import checks
from vllm.config.args import EngineArgs
from vllm.config.hub import ModelFiles
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_FILE = "generation_config.json"

# Transformers' names, and those of `SamplingParams`.
_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "max_tokens": "max_tokens",
}


def resolve_generation(
    args: EngineArgs, files: ModelFiles, hf_config: Any
) -> tuple[dict[str, Any], frozenset[int]]:
    """The default sampling values, and the end-of-sequence ids, which no argument removes."""
    own = files.read_json(_FILE) or {}
    if args.generation_config in ("auto", "vllm"):
        chosen = own if args.generation_config == "auto" else {}
    elif (
        other := ModelFiles(args.generation_config, token=args.hf_token).read_json(_FILE)
    ) is not None:
        chosen = other
    else:
        expected = f"auto, vllm or a folder that holds {_FILE}"
        checks.refuse("generation_config", args.generation_config, expected)
    overrides = args.override_generation_config or {}
    chosen = {**chosen, **overrides}
    defaults = {}
    for name, ours in _SAMPLING_NAMES.items():
        if chosen.get(name) is None:
            continue
        try:
            SamplingParams(**{ours: chosen[name]})
            defaults[ours] = chosen[name]
        except VLLMValidationError as error:  # Or else every request would be blamed for it.
            if name in overrides:
                argument = "override_generation_config"
                raise VLLMValidationError(f"In {argument}, {error}", parameter=argument) from None
            logger.warning("Going on without a default from %s: %s", _FILE, error)
    eos_ids: set[int] = set()
    for source in own, chosen, vars(hf_config):
        if (ids := source.get("eos_token_id")) is not None:
            listed = ids if isinstance(ids, list | tuple) else [ids]
            eos_ids.update(checks.integer("eos_token_id", token) for token in listed)
    return defaults, frozenset(token for token in eos_ids if 0 <= token < hf_config.vocab_size)
