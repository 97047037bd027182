"""The settings that sentence-transformers saves beside a model's modules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm import checks
from vllm.config.hub import ModelFiles
from vllm.exceptions import CheckpointError

LIBRARY_FILE = "config_sentence_transformers.json"

_SIMILARITIES = "cosine", "dot", "euclidean", "manhattan"
_LENGTHS = "max_length", "model_max_length"
# The keywords that it hands to Transformers, and those among them that change no result.
_TOKENIZER_KEYWORDS = "tokenizer_args", "processor_kwargs"
_MODEL_KEYWORDS = "model_args", "model_kwargs", "config_args", "config_kwargs"
_LAYOUT = "padding", "padding_side", "pad_to_multiple_of", "truncation", "return_tensors"
_LOADING = "trust_remote_code", "use_fast", "dtype", "torch_dtype", "attn_implementation"


@dataclass(frozen=True, kw_only=True)
class SavedSettings:
    """The defaults are those of a model that sentence-transformers didn't save."""

    prompts: Mapping[str, str] = field(default_factory=dict)  # By name. One goes before a text.
    default_prompt_name: str | None = None
    # If texts go through the chat template: "flat" gives it strings, and "structured" parts.
    message_format: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_length: int | None = None
    lower_case: bool = False
    truncate_dim: int | None = None  # Applied last, so after any normalizing.
    similarity: str = "cosine"


def read_settings(files: ModelFiles, model_type: str) -> SavedSettings:
    library = files.read_json(LIBRARY_FILE) or {}
    # Early releases named the file after the model's type.
    module = files.read_json("sentence_bert_config.json")
    module = module or files.read_json(f"sentence_{model_type}_config.json") or {}
    processing = _section(module, "processing_kwargs")
    lengths: list[Any] = []
    for parent, keys in (processing, ("text", "common")), (module, _TOKENIZER_KEYWORDS):
        for key in keys:
            keywords = _keywords(files, parent, key, (*_LENGTHS, *_LAYOUT, *_LOADING))
            lengths += map(keywords.get, _LENGTHS)
    for key in _MODEL_KEYWORDS:
        _keywords(files, module, key, _LOADING)
    template_kwargs = dict(_section(processing, "chat_template"))
    lengths.insert(0, template_kwargs.get("max_length"))
    for key in *_LENGTHS, *_LAYOUT, "restore_suffix":
        template_kwargs.pop(key, None)
    length = next(filter(None, lengths), None) or module.get("max_seq_length")
    length = length or (files.read_json("tokenizer_config.json") or {}).get("model_max_length")

    prompts = {
        name: checks.text(f"prompts.{name}", text or "")
        for name, text in _section(library, "prompts").items()
    }
    if (default := library.get("default_prompt_name")) is not None:
        checks.choice("default_prompt_name", default, prompts)
    if (size := library.get("truncate_dim")) is not None:
        checks.integer("truncate_dim", size, 1)
    similarity = library.get("similarity_fn_name") or "cosine"
    return SavedSettings(
        prompts=prompts,
        default_prompt_name=default,
        message_format=_message_format(_section(module, "modality_config")),
        template_kwargs=template_kwargs,
        max_length=int(checks.number("max_seq_length", length, 1)) if length else None,
        lower_case=bool(module.get("do_lower_case")),
        truncate_dim=size,
        similarity=checks.choice("similarity_fn_name", similarity, _SIMILARITIES),
    )


def _section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return checks.mapping(key, values.get(key) or {})


def _keywords(
    files: ModelFiles, values: Mapping[str, Any], key: str, known: Collection[str]
) -> Mapping[str, Any]:
    keywords = _section(values, key)
    if unknown := [name for name in keywords if name not in known]:
        raise CheckpointError(
            f"The sentence_bert_config.json of {files.name!r} sets {unknown[0]:.100} in {key}, "
            "which isn't implemented. Move it to the config of the model or its tokenizer."
        )
    return keywords


def _message_format(modalities: Mapping[str, Any]) -> str | None:
    if "message" not in modalities:
        return None
    named = _section(modalities, "message").get("format", "flat")
    return checks.choice("modality_config.message.format", named, ("flat", "structured"))
