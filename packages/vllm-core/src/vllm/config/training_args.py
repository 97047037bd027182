"""The engine arguments that trainers set."""

# ruff: noqa: RUF009 (the calls make dataclass fields)

from dataclasses import dataclass

from vllm import checks
from vllm.config import WeightTransferConfig
from vllm.config.options import option

LOGPROBS_MODES = "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"


@dataclass(kw_only=True)
class TrainingArgs:
    logprobs_mode: str = option(
        "raw_logprobs",
        "What logprobs hold. Processed ones follow penalties, masks, temperature, top-k and top-p.",
        choices=LOGPROBS_MODES,
    )
    worker_extension_cls: str | None = option(
        None, "A class, as module.Class, whose methods collective_rpc can call on each rank."
    )
    weight_transfer_config: dict | None = option(
        None, 'Tells trainers that they may broadcast weights: {"backend": "nccl"}.'
    )
    enable_extensible_kv_cache: bool | None = option(
        None, "Has no effect: the cache keeps its size."
    )

    def check_training_args(self) -> None:
        self.worker_extension_cls = self.worker_extension_cls or None
        if (given := self.weight_transfer_config) is not None:
            given = vars(given) if isinstance(given, WeightTransferConfig) else given
            config = {"backend": "nccl"} | dict(checks.mapping("weight_transfer_config", given))
            if config != {"backend": "nccl"}:
                checks.refuse("weight_transfer_config", given, '{"backend": "nccl"}')
            self.weight_transfer_config = config
