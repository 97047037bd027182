"""Whether a model embeds or classifies, and how: from sentence-transformers' files, and flags."""

import json
from dataclasses import replace
from typing import Any, NoReturn

from vllm import checks
from vllm.config import ModelConfig, PoolingConfig
from vllm.config.args import EngineArgs
from vllm.config.hub import ModelFiles
from vllm.config.label_tokens import find_label_tokens
from vllm.config.pretrained import HEAD_TASKS, HEADLESS_SUFFIX, usual_architectures
from vllm.config.sentence_transformers import LIBRARY_FILE, SavedSettings, read_settings
from vllm.exceptions import CheckpointError
from vllm.plugins.kinds import FALLBACK_MODEL, MODELS

# Each method, as `pooling_type` spells it and as the keys of older files do. In those files' order.
_METHODS = {
    "cls": ("CLS", "cls_token"),
    "max": ("MAX", "max_tokens"),
    "mean": ("MEAN", "mean_tokens"),
    "mean_sqrt_len_tokens": ("MEAN_SQRT_LEN", "mean_sqrt_len_tokens"),
    "weightedmean": ("WEIGHTED_MEAN", "weightedmean_tokens"),
    "lasttoken": ("LAST", "lasttoken"),
    "all": ("ALL", "all"),
}
_TYPE_KEYS = "pooling_type", "seq_pooling_type", "tok_pooling_type"
_ACTIVATION_KEYS = "use_activation", "normalize", "activation", "softmax"
_TASKS = {"embedding": "embed", "score": "classify"}


def resolve_pooling(args: EngineArgs, files: ModelFiles, model: ModelConfig) -> ModelConfig:
    """`model`, with its `pooling` unless it generates."""
    kind = MODELS.load(model.architecture)  # If it is no `CausalLM`, building it says so.
    is_encoder = hasattr(kind, "is_bidirectional") and kind.is_bidirectional(model.hf_config)
    modules = _modules(files)
    overrides = args.pooler_config or args.override_pooler_config or {}
    tokens = None if is_encoder else find_label_tokens(model, files, modules)
    if (task := _task(args, model, is_encoder, bool(modules or overrides), bool(tokens))) is None:
        return model
    if model.architecture == FALLBACK_MODEL:
        raise CheckpointError(
            f"{args.model!r} runs on Transformers' own code, which can only generate here."
        )
    pooling = PoolingConfig(
        task=task, methods=(_usual_method(task, model, is_encoder),), activation="normalize"
    )
    if task != "embed":
        labels = len(tokens.labels) if tokens else model.hf_config.num_labels
        activation = _activation(model.hf_config, files, labels)
        pooling = replace(pooling, size=labels, activation=activation)
    if task == "classify" and tokens:
        pooling = replace(pooling, label_tokens=tokens.labels, baseline_token=tokens.baseline)
        modules = modules[:1]
    saved = read_settings(files, model.hf_config.model_type) if modules else SavedSettings()
    if modules and task == "embed":
        pooling = _as_listed(pooling, modules, files)
    elif modules[1:] and (files.read_json(LIBRARY_FILE) or {}).get("model_type") == "CrossEncoder":
        _unsupported(files, f"{modules[1][0]} after a classifier")
    pooling = _overridden(pooling, overrides)
    if task == "token_classify" and pooling.methods != ("all",):
        checks.refuse("pooler_config", overrides, "for ALL tokens, as each is classified")
    if pooling.label_tokens and pooling.methods != ("lasttoken",):
        checks.refuse("pooler_config", overrides, "for the LAST token, whose logits are read")
    length = model.max_model_len
    if args.max_model_len is None:  # The length that it was tuned for.
        length = min(length, saved.max_length or length)
    pooling = replace(
        pooling,
        size=pooling.size or _embedding_size(pooling, model.hf_config, files),
        saved=saved,
        whole_prompts=is_encoder or pooling.methods != ("lasttoken",),
    )
    return replace(model, pooling=pooling, max_model_len=length)


def _usual_method(task: str, model: ModelConfig, is_encoder: bool) -> str:
    if task == "token_classify":
        return "all"
    if task == "classify" and (named := getattr(model.hf_config, "classifier_pooling", None)):
        return checks.choice("classifier_pooling", named, ("cls", "mean"))
    return "cls" if is_encoder else "lasttoken"


def _task(
    args: EngineArgs, model: ModelConfig, is_encoder: bool, hinted: bool, has_label_tokens: bool
) -> str | None:
    (name, *_) = model.hf_config.architectures or [model.architecture]
    heads = (task for suffix, task in HEAD_TASKS.items() if name.endswith(suffix))
    classifies = "classify" if has_label_tokens else next(heads, None)
    named_bare = name.endswith(HEADLESS_SUFFIX) and name not in MODELS
    headless = is_encoder or (named_bare and name not in usual_architectures().values())
    asked = args.convert if args.task == "auto" else _TASKS.get(args.task, args.task)
    if "generate" in (asked, args.runner):
        classifies = None if has_label_tokens else classifies  # It still has its own head.
        if classifies or headless or asked in ("embed", "classify") or args.runner == "pooling":
            flag = "task" if asked == "generate" else "runner"
            checks.refuse(flag, "generate", f"auto, as {name} is used to embed or classify")
        return None
    if asked == "classify" and not classifies and args.task != "score":
        flag = "task" if args.task != "auto" else "convert"
        checks.refuse(flag, asked, f"auto or embed, as {name} has no head that classifies")
    if classifies and asked != "embed":
        return classifies
    wanted = asked in ("embed", "classify") or args.runner == "pooling"
    return "embed" if wanted or headless or hinted else None


def _modules(files: ModelFiles) -> list[tuple[str, str]]:
    """The class and the folder of each."""
    if (path := files.find("modules.json")) is None:
        return []
    try:
        listed = json.loads(path.read_bytes())
        return [(each["type"].rpartition(".")[2], each["path"].strip("/")) for each in listed]
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} must list modules, each with a type and a path ({error!r}). Repair it."
        ) from error


def _as_listed(
    pooling: PoolingConfig, modules: list[tuple[str, str]], files: ModelFiles
) -> PoolingConfig:
    first, *rest = modules
    if first != ("Transformer", "") or not rest or rest[0][0] != "Pooling":
        _unsupported(files, " then ".join(kind for kind, _ in modules))
    (_, folder), *rest = rest
    if (values := files.read_json(name := f"{folder}/config.json")) is None:
        raise CheckpointError(f"{files.name!r} lacks {name}, which modules.json lists.")
    older = [method for method, (_, key) in _METHODS.items() if values.get(f"pooling_mode_{key}")]
    named = values.get("pooling_mode") or older or "mean"
    listed = named if isinstance(named, list) else [named]
    methods = tuple(checks.choice("pooling_mode", str(each).lower(), _METHODS) for each in listed)
    for kind, folder in rest:
        if kind not in ("Dense", "Normalize"):
            _unsupported(files, kind)
        settings = files.read_json(f"{folder}/config.json") or {}
        for key in "module_input_name", "module_output_name":
            if settings.get(key) not in (None, "sentence_embedding"):
                _unsupported(files, f"a {kind} whose {key} is {settings[key]!r}")
    normalized = bool(rest) and rest[-1][0] == "Normalize"
    layers = tuple(rest[: len(rest) - normalized])
    return replace(
        pooling,
        methods=methods,
        layers=layers,
        use_activation=normalized,
        include_prompt=checks.boolean("include_prompt", values.get("include_prompt", True)),
    )


def _embedding_size(pooling: PoolingConfig, hf_config: Any, files: ModelFiles) -> int:
    size = hf_config.get_text_config().hidden_size * len(pooling.methods)
    for kind, folder in pooling.layers:
        if kind == "Dense":
            values = files.read_json(name := f"{folder}/config.json") or {}
            checks.integer(f"in_features in {name}", values.get("in_features"), size, size)
            size = checks.integer(f"out_features in {name}", values.get("out_features"), 1)
    return size


def _unsupported(files: ModelFiles, found: str) -> NoReturn:
    raise CheckpointError(
        f"The modules.json of {files.name!r} has {found:.200}, which isn't implemented. It must "
        "have a Transformer in the model's own folder, a Pooling, and then any Dense or Normalize."
    )


def _activation(hf_config: Any, files: ModelFiles, labels: int) -> str:
    """Of a classifier. A cross-encoder may name one, in any of three places."""
    named = (
        (files.read_json(LIBRARY_FILE) or {}).get("activation_fn")
        or (getattr(hf_config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(hf_config, "sbert_ce_default_activation_function", None)
    )
    if named:
        name = str(named).rpartition(".")[2].lower()
        return checks.choice("activation_fn", name, ("identity", "sigmoid", "softmax"))
    if hf_config.problem_type == "regression":
        return "identity"
    apart = labels == 1 or hf_config.problem_type == "multi_label_classification"
    return "sigmoid" if apart else "softmax"


def _overridden(pooling: PoolingConfig, overrides: dict[str, Any]) -> PoolingConfig:
    types = {spelling: method for method, (spelling, _) in _METHODS.items()}
    for key, value in overrides.items():
        if value is None:
            continue
        if checks.choice("pooler_config", key, (*_TYPE_KEYS, *_ACTIVATION_KEYS)) in _TYPE_KEYS:
            method = types[checks.choice(key, str(value).upper(), types)]
            pooling = replace(pooling, methods=(method,))
        else:
            pooling = replace(pooling, use_activation=checks.boolean(key, value))
    return pooling
