"""Says that an error is the draft model's."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm.exceptions import CheckpointError, VLLMValidationError


@contextmanager
def draft_model_errors() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, VLLMValidationError) as error:
        error.args = (f"The draft model of speculative_config can't be used. {error}",)
        raise
