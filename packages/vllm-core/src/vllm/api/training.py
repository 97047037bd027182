"""For executors and servers that let a trainer reach the ranks."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.engine.control import RankControl as RankControl
    from vllm.engine.control import WeightStatus as WeightStatus
    from vllm.engine.worker import Worker as Worker
    from vllm.exceptions import WeightsUnavailableError as WeightsUnavailableError
    from vllm.weights.ledger import Refusal as Refusal
    from vllm.weights.transfer import TensorSpec as TensorSpec
else:
    __all__, __getattr__ = export(__name__)
