"""A request's `kv_transfer_params`, by which a router splits prefill from decode."""

from typing import Any

from vllm import checks
from vllm.config import EngineConfig
from vllm.plugins.kinds import CACHE_CONNECTORS
from vllm.sampling_params import SamplingParams


def read_transfer_params(params: SamplingParams, config: EngineConfig) -> dict[str, Any] | None:
    if not (given := (params.extra_args or {}).get("kv_transfer_params")):
        return None
    given = checks.mapping("kv_transfer_params", given)
    if config.connector_config is None:
        checks.reject("kv_transfer_params", "is not supported without --kv-transfer-config.")
    checked = CACHE_CONNECTORS.load(config.connector_config.name).read_params(given)
    return None if params.use_beam_search else checked  # Each beam would exchange its own.
