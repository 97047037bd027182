"""Upstream's variables that change a result. Each is followed, or refused here."""

import os
from typing import NoReturn

from vllm import checks
from vllm.config import EngineConfig
from vllm.exceptions import VLLMValidationError
from vllm.plugins.kinds import PLATFORMS

_BATCH_INVARIANT = "VLLM_BATCH_INVARIANT"


def check_model_source(model: str) -> None:
    """Before any download, as the same name may be another model's here."""
    if os.environ.get("VLLM_MODEL_REDIRECT_PATH"):
        checks.unsupported("VLLM_MODEL_REDIRECT_PATH", "table of other names for models")
    if checks.env_flag("VLLM_USE_MODELSCOPE") and not os.path.exists(os.path.expanduser(model)):
        checks.unsupported("VLLM_USE_MODELSCOPE", "way to download from ModelScope")


def wants_batch_invariance() -> bool:
    return checks.env_flag(_BATCH_INVARIANT)


def check_batch_invariance(config: EngineConfig) -> None:
    """What is known before the model is built. The runner checks the rest."""
    if not wants_batch_invariance():
        return
    device = config.device_config
    if not PLATFORMS.load(device.platform).batch_invariant:
        refuse_batch_invariance(f"the platform {device.platform!r} doesn't promise that")
    if device.executor not in ("uni", "external_launcher") or config.parallel_config.world_size > 1:
        refuse_batch_invariance(f"the executor {device.executor!r} doesn't promise that")
    if config.model_config.pooling:
        refuse_batch_invariance("pooling runs on PyTorch's ops")


def refuse_batch_invariance(reason: str) -> NoReturn:
    raise VLLMValidationError(
        f"{_BATCH_INVARIANT} asks for the same result in any batch, but {reason}. Unset it.",
        parameter=_BATCH_INVARIANT,
    )
