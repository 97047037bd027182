"""Upstream's chains of attributes, from an engine down to its model."""

from types import SimpleNamespace
from typing import Any

from vllm.frontend.front_end import FrontEnd
from vllm.library.llm_engine import LLMEngine


class ModelExecutor:
    def __init__(self, engine: LLMEngine) -> None:
        self.collective_rpc, self.apply_model = engine.collective_rpc, engine.apply_model
        self._engine = engine

    @property
    def driver_worker(self) -> Any:
        with self._engine.hold_engine() as engine:
            return engine.worker()


def attribute(front_end: FrontEnd, name: str) -> Any:
    """One that `front_end` doesn't have itself."""
    if name == "output_processor":
        return SimpleNamespace(
            get_num_unfinished_requests=front_end.get_num_unfinished_requests,
            has_unfinished_requests=lambda: front_end.get_num_unfinished_requests() > 0,
            request_states=dict.fromkeys(front_end.unfinished_request_ids()),
        )
    if name == "model_executor" and isinstance(front_end, LLMEngine):
        return ModelExecutor(front_end)
    if name == "engine_core" and isinstance(front_end, LLMEngine):
        core = SimpleNamespace(model_executor=ModelExecutor(front_end))
        return SimpleNamespace(engine_core=core)
    message = f"{type(front_end).__name__!r} object has no attribute {name!r}"
    raise AttributeError(message, name=name, obj=front_end)
