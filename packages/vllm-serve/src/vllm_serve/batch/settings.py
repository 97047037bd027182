"""The flags that decide a batch's answers. Each result notes them, for a later run to compare."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from vllm.api import DTYPES, EngineArgs, load_chat_template
from vllm_serve.options import ServiceOptions

# Limits and the flags that tune speed are left out: changing them is how a failed run is mended.
_ENGINE = (
    "model",
    "revision",
    "code_revision",
    "tokenizer",
    "tokenizer_revision",
    "tokenizer_mode",
    "config_format",
    "load_format",
    "skip_tokenizer_init",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "model_loader_extra_config",
    "hf_overrides",
    "rope_scaling",
    "rope_theta",
    "mm_processor_kwargs",
    "seed",
    "generation_config",
    "override_generation_config",
    "runner",
    "convert",
    "task",
    "pooler_config",
    "override_pooler_config",
)
_CHAT = (
    "chat_template",
    "chat_template_content_format",
    "default_chat_template_kwargs",
    "response_role",
    "tool_call_parser",
    "exclude_tools_when_tool_choice_none",
    "reasoning_parser",
)


class BatchSettings:
    """As short hashes, so that results hold no path. A flag at its default has none."""

    def __init__(self, args: EngineArgs, options: ServiceOptions) -> None:
        defaults = vars(EngineArgs()) | vars(ServiceOptions()) | {"model": None}
        given = vars(args) | vars(options)
        given["dtype"] = DTYPES.get(args.dtype, args.dtype)
        given["revision"] = None if args.revision == "main" else args.revision
        if args.tokenizer_mode in ("hf", "slow"):
            given["tokenizer_mode"] = "auto"
        given["chat_template"] = load_chat_template(options.chat_template)
        changed = {name: value for name, value in given.items() if value != defaults.get(name)}
        self._always = {name: _hash(changed[name]) for name in _ENGINE if name in changed}
        self._chat = {name: _hash(changed[name]) for name in _CHAT if name in changed}
        self._adapters = options.lora_modules

    def behind(self, body: Mapping[str, Any]) -> dict[str, str]:
        """Those that bear on a response's body."""
        settings = self._always | ({} if body.get("object") == "text_completion" else self._chat)
        name = body.get("model")
        for adapter in self._adapters:  # NAME=PATH, or JSON.
            if adapter.startswith(f"{name}=") or json.dumps(name) in adapter:
                settings["lora_modules"] = _hash(adapter)
        return settings

    def differing(self, noted: Mapping[str, str], body: Mapping[str, Any]) -> list[str]:
        """The flags in which an earlier run differed from this one."""
        names = {name for name, _ in noted.items() ^ self.behind(body).items()}
        return sorted(f"--{name.replace('_', '-')}" for name in names)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]
