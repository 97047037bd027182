"""From a `LoRARequest`, which users import from here, to what the engine loads."""

import os

from vllm import checks
from vllm.config import EngineConfig
from vllm.exceptions import VLLMValidationError
from vllm.types.lora_request import LoRARequest
from vllm.types.messages import AdapterSource


def adapter_source(request: object, config: EngineConfig) -> AdapterSource:
    if not isinstance(request, LoRARequest):
        checks.refuse("lora_request", request, "a LoRARequest")
    if config.lora_config is None:
        message = "lora_request needs an engine that was started with enable_lora (--enable-lora)."
        raise VLLMValidationError(message, parameter="lora_request")
    path = request.lora_path
    path = checks.text("lora_path", os.fspath(path) if isinstance(path, os.PathLike) else path)
    return AdapterSource(
        checks.text("lora_name", request.lora_name),
        checks.integer("lora_int_id", request.lora_int_id, 1),
        os.path.abspath(path) if os.path.exists(path) else os.path.expanduser(path),
        checks.boolean("load_inplace", request.load_inplace),
    )
