"""Upstream's `vllm.envs`: each variable as it is set now, or else what holds here without it."""

import os
from typing import Any

from vllm import checks

DEFAULTS: dict[str, Any] = {
    "VLLM_ALLOW_INSECURE_SERIALIZATION": False,
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": False,
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": False,
    "VLLM_API_KEY": None,
    "VLLM_ATTENTION_BACKEND": None,
    "VLLM_BATCH_INVARIANT": False,
    "VLLM_CACHE_ROOT": os.path.expanduser("~/.cache/vllm"),
    "VLLM_CONFIGURE_LOGGING": True,
    "VLLM_ENABLE_V1_MULTIPROCESSING": False,
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": 300,
    "VLLM_HOST_IP": "",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": 5,
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": False,
    "VLLM_LOGGING_CONFIG_PATH": None,
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_NO_USAGE_STATS": True,
    "VLLM_SERVER_DEV_MODE": False,
    "VLLM_TORCH_PROFILER_DIR": None,
    "VLLM_USE_MODELSCOPE": False,
    "VLLM_USE_V1": True,
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


def read(name: str) -> Any:
    if name not in DEFAULTS:
        raise AttributeError(f"module 'vllm.envs' has no attribute {name!r}")
    if isinstance(default := DEFAULTS[name], bool):
        return checks.env_flag(name, default)
    return (
        checks.env_int(name, default) if isinstance(default, int) else os.environ.get(name, default)
    )
