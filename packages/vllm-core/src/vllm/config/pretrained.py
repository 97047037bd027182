"""A checkpoint's config.json, with the user's overrides, as a Transformers config."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from vllm import checks
from vllm.config.args import EngineArgs
from vllm.config.formats import detect_format, named_format
from vllm.config.hub import ModelFiles
from vllm.exceptions import CheckpointError, PluginError
from vllm.plugins.kinds import FALLBACK_MODEL, MODELS, ModelRegistry

# How the name of an architecture ends if it has no head, or one that classifies prompts or tokens.
HEADLESS_SUFFIX = "Model"
HEAD_TASKS = {"ForSequenceClassification": "classify", "ForTokenClassification": "token_classify"}

# What a change of RoPE scaling leaves as it was.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")


def read_config(files: ModelFiles, config_format: str = "auto") -> dict[str, Any]:
    """The values in config.json, as Transformers would read them, or those of a plugin's format."""
    if kind := named_format("config_format", config_format):
        return kind(files).read_config()
    values = files.read_json("config.json")
    if values is None:
        if config_format == "auto" and (found := detect_format(files.names(), "config_file")):
            return read_config(files, found)
        raise CheckpointError(
            f"{files.name!r} has no config.json. Pass a model saved in the Transformers format, "
            f"or one of its files by a tag, such as '{files.name}:Q4_K_M'."
        )
    from transformers.configuration_utils import PreTrainedConfig, get_configuration_file

    with _validating(files.name, overridden=False):
        for_this_version = get_configuration_file(values.get("configuration_files") or [])
    if for_this_version != "config.json":
        values = files.read_json(for_this_version) or values
    with _validating(files.name, overridden=False):
        values = PreTrainedConfig._decode_special_floats(values)
    # Early compressors used another key, and a model of several parts may keep it with its text.
    text = values.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    for settings in nested, values.get("compression_config"):
        if isinstance(settings, dict) and "quant_method" in settings:
            values["quantization_config"] = values.get("quantization_config") or settings
    settings = values.get("quantization_config") or {}
    if isinstance(settings, dict) and "quant_method" not in settings:
        match files.read_json("hf_quant_config.json"):  # There the tool's name is the method's.
            case {"producer": {"name": str(tool)}, **exported}:
                values["quantization_config"] = exported | {"quant_method": tool}
    return values


def load_hf_config(args: EngineArgs, files: ModelFiles) -> Any:
    values = read_config(files, args.config_format)
    rope = {"rope_scaling": args.rope_scaling, "rope_theta": args.rope_theta}
    overrides: dict[str, Any] = {key: value for key, value in rope.items() if value is not None}
    if args.hf_overrides is not None and not callable(args.hf_overrides):
        overrides |= checks.mapping("hf_overrides", args.hf_overrides)
    _check_types(values | overrides, files.name)
    named = values | overrides
    native = _native(named.get("architectures"), str(named.get("model_type")), args.model_impl)
    model_class = MODELS.load(native) if native else None
    with _validating(files.name, bool(overrides)):
        values = getattr(model_class, "translate_config", dict)(_overridden(values, overrides))
    config_class = _config_class(values, args, files)
    with _validating(files.name, bool(overrides)):
        config = config_class.from_dict(values, name_or_path=files.name)
    if callable(args.hf_overrides):
        config = args.hf_overrides(config) or config
        if rope_parameters := getattr(config, "rope_parameters", None):
            if "rope_theta" in vars(config):  # The function used the older spelling.
                rope_parameters["rope_theta"] = config.rope_theta
            config.standardize_rope_params()
    return config


@contextmanager
def _validating(model: str, overridden: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each config class has checks, and errors, of its own.
        raise CheckpointError(
            f"The config.json of {model!r}{', with the overrides,' if overridden else ''} is "
            f"not valid: {' '.join(str(error).split())}"
        ) from error


def find_architecture(hf_config: Any, model_impl: str) -> str:
    """The first of the checkpoint's architectures that a plugin provides, or else the fallback."""
    model_type = hf_config.model_type
    names = hf_config.architectures or [usual_architectures().get(model_type, model_type)]
    native = _native(names, model_type, model_impl)
    if native and native != FALLBACK_MODEL:  # A family may hand a checkpoint on to that.
        return native
    from transformers.models.auto import modeling_auto

    image_text = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    usual = {FALLBACK_MODEL, usual_architectures().get(model_type), image_text.get(model_type)}
    known = not usual.isdisjoint(names) or _is_renamed_on_loading(model_type)
    if known and model_impl != "vllm" and FALLBACK_MODEL in MODELS:
        return FALLBACK_MODEL
    how = "" if model_impl == "auto" else f" with model_impl={model_impl!r}"
    raise PluginError(
        f"The architecture {' or '.join(map(repr, names))} is not supported{how}. Supported: "
        f"{', '.join(ModelRegistry.get_supported_archs()) or 'none'}. Install a plugin that "
        "provides it, or add it with ModelRegistry.register_model."
    )


def _native(names: Sequence[Any] | None, model_type: str, model_impl: str) -> str | None:
    """The first of `names` that a plugin provides, or the type's own under another head."""
    if model_impl == "transformers":
        return None
    usual = usual_architectures().get(model_type)
    reheaded = not names or str(names[0]).endswith((HEADLESS_SUFFIX, *HEAD_TASKS))
    candidates = [*map(str, names or ()), *([usual] if reheaded and usual else [])]
    if _is_renamed_on_loading(model_type):  # That family wouldn't know its tensors.
        candidates = [name for name in candidates if name != usual]
    return next((name for name in candidates if name in MODELS), None)


def _is_renamed_on_loading(model_type: str) -> bool:
    """Whether Transformers runs it on another family's code, by giving its tensors other names."""
    usual = usual_architectures()
    family = usual.get(model_type, "").lower().removesuffix("forcausallm")
    home = next((kind for kind in usual if kind.replace("_", "") == family), None)
    if home is None or model_type.startswith(home):
        return False
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    own, usual_ones = (
        [each.source_patterns for each in get_checkpoint_conversion_mapping(kind) or ()]
        for kind in (model_type, home)
    )
    return own != usual_ones


def usual_architectures() -> Mapping[str, str]:
    """By model type."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _check_types(values: Mapping[str, Any], model: str) -> None:
    """Of the values that are read here, and that Transformers takes on trust."""

    def checked(parent: Mapping[str, Any], key: str, kind: type) -> Any:
        if not isinstance(value := parent.get(key) or kind(), kind):
            raise CheckpointError(
                f"In the config.json of {model!r}, {key} must be a {kind.__name__}, got "
                f"{value!r:.100}. Repair it."
            )
        return value

    checked(values, "architectures", list)
    checked(values, "auto_map", dict)
    checked(checked(values, "quantization_config", dict), "quant_method", str)


def _config_class(values: Mapping[str, Any], args: EngineArgs, files: ModelFiles) -> Any:
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    remote = (values.get("auto_map") or {}).get("AutoConfig")
    if remote and args.trust_remote_code:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        return get_class_from_dynamic_module(
            remote,
            files.name,
            cache_dir=files.download_dir,
            revision=files.revision,
            token=files.token,
            code_revision=args.code_revision,
        )
    model_type = str(values.get("model_type"))
    if model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    if remote:
        raise CheckpointError(
            f"The config of {files.name!r} is defined by code that comes with it. If you trust "
            "that code, pass trust_remote_code=True (--trust-remote-code)."
        )
    # The architecture's own class supplies the defaults that its model counts on.
    for model_type, architecture in usual_architectures().items():
        if architecture in (values.get("architectures") or ()):
            return CONFIG_MAPPING[model_type]
    return PreTrainedConfig  # A plugin's own model type: its values become attributes.


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with `overrides`, whichever spelling of RoPE each of them uses."""
    merged = dict(values)
    for key, value in overrides.items():
        sub_config = key.endswith("_config") and isinstance(values.get(key), dict)
        merged[key] = _overridden(values[key], value) if sub_config and value else value
    if "torch_dtype" in overrides:
        merged["dtype"] = merged.pop("torch_dtype")

    old = values.get("rope_scaling") or values.get("rope_parameters") or {}
    basics = {key: value for key, value in old.items() if key in _ROPE_BASICS}
    new = overrides.get("rope_parameters", overrides.get("rope_scaling", old)) or {}
    named = {key: overrides[key] for key in _ROPE_BASICS if key in overrides}
    if "rope_parameters" in values:  # Transformers would drop its base for a `rope_scaling`.
        stored = values["rope_parameters"] or {}
        basics = {key: stored[key] for key in _ROPE_BASICS if key in stored} | basics
    if rope := basics | dict(new) | named:
        spelling = "rope_parameters" if "rope_parameters" in values else "rope_scaling"
        merged.pop("rope_parameters", None)
        merged.pop("rope_scaling", None)
        merged[spelling] = rope
    return merged
