"""`speculative_config`, and its other spellings."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm import checks
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.config.args import EngineArgs
from vllm.config.draft_errors import draft_model_errors
from vllm.config.pretrained import read_config
from vllm.config.single_file import SingleFile
from vllm.exceptions import PluginError
from vllm.plugins.kinds import PROPOSERS

MAX_SPECULATIVE_TOKENS = 32

_ALIASES = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
}
_MODEL_KEYS = "revision", "code_revision", "quantization"
_TARGET_ARGUMENTS = "download_dir", "hf_token", "trust_remote_code", "seed"
_NGRAM = "ngram", "[ngram]"


def resolve_speculative(
    args: EngineArgs, target: ModelConfig, resolve_model: Callable[[EngineArgs], ModelConfig]
) -> SpeculativeConfig | None:
    if not (values := _gather(args)):
        return None
    if target.pooling:
        checks.refuse("speculative_config", values, "unset for a model that doesn't generate")
    model = values.get("model", "")
    own: dict[str, Any] = {key: values.get(key) for key in _MODEL_KEYS}
    config = _settings(args, values)
    if not (kind := PROPOSERS.load(config.method)).runs_model:
        return config
    if kind.in_target:
        return replace(config, model_config=target)
    shared = {key: getattr(args, key) for key in _TARGET_ARGUMENTS}
    draft_args = EngineArgs(
        model, dtype=target.dtype, generation_config="vllm", runner="generate", **own, **shared
    )
    if args.load_format == "dummy":
        draft_args.load_format = args.load_format
    return replace(config, model_config=_resolve_draft(kind, draft_args, target, resolve_model))


def check_speculative(args: EngineArgs) -> None:
    """What can be checked without a model's files."""
    if values := _gather(args):
        if values.get("model") not in (None, *_NGRAM):
            values.setdefault("method", "draft_model")
        _settings(args, values)


def _settings(args: EngineArgs, values: dict[str, Any]) -> SpeculativeConfig:
    model = values.pop("model", None)
    method = values.pop("method", None) or _method_for(model, values, args)
    kind = PROPOSERS.load(method := checks.text("method", method))
    tokens = values.pop("num_speculative_tokens", None)
    max_batch_size = values.pop("disable_by_batch_size", checks.INT64_MAX)
    config = SpeculativeConfig(
        method=method,
        num_speculative_tokens=checks.integer(
            "num_speculative_tokens", tokens, 1, MAX_SPECULATIVE_TOKENS
        ),
        adaptive=checks.boolean("adaptive", values.pop("adaptive", True)),
        disable_by_batch_size=checks.integer("disable_by_batch_size", max_batch_size, 2),
    )
    if not kind.runs_model or kind.in_target:
        if model not in (None, *([args.model] if kind.in_target else _NGRAM)):
            checks.refuse("speculative_config", model, f"without a model, for {method}")
        return replace(config, options=kind.check_options(values))
    if model is None:
        checks.refuse("speculative_config", args.speculative_config, f"given a model, for {method}")
    options = {key: value for key, value in values.items() if key not in _MODEL_KEYS}
    return replace(config, options=kind.check_options(options))


def _gather(args: EngineArgs) -> dict[str, Any]:
    values = {key: x for key, x in (args.speculative_config or {}).items() if x is not None}
    for name, key in _ALIASES.items():
        if (value := getattr(args, name)) and values.setdefault(key, value) != value:
            checks.refuse(name, value, f"unset, as {key} is already {values[key]!r:.100}")
    return values


def _method_for(model: Any, values: dict[str, Any], args: EngineArgs) -> str:
    if model is None:
        methods = ", ".join(PROPOSERS.names())
        checks.refuse("speculative_config", None, f"given a model, or a method ({methods})")
    if model in _NGRAM:
        return "ngram"
    shared = {key: getattr(args, key) for key in _TARGET_ARGUMENTS}
    files = EngineArgs(model, revision=values.get("revision"), **shared).files
    with draft_model_errors():
        config = {} if SingleFile.find(files) else read_config(files)
    for method in PROPOSERS.names():
        with suppress(PluginError):  # A broken plugin fails only when it is named.
            kind = PROPOSERS.load(method)
            if kind.runs_model and kind.recognizes(config):
                return method
    return "draft_model"


def _resolve_draft(
    kind: Any, args: EngineArgs, target: ModelConfig, resolve: Callable[[EngineArgs], ModelConfig]
) -> ModelConfig:
    with draft_model_errors():
        files = args.files
        has_tokenizer = True
        if SingleFile.find(files) is None:
            args.hf_overrides = kind.config_overrides(read_config(files))
            has_tokenizer = files.find("tokenizer_config.json") is not None
        args.skip_tokenizer_init = not has_tokenizer or target.tokenizer is None
        draft = replace(resolve(args), max_model_len=target.max_model_len)
        kind.check_model(draft, target)
    return draft
