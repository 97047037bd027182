"""Validates finished answers in worker processes, where slow ones don't hold up quick ones."""

from contextlib import suppress

from vllm_structured.workers import CrashError, TimeLimitError, WorkerPool

FAST_SECONDS = 0.25  # An answer that takes longer starts again among the slow ones.
REMEDY = "Make it simpler, or raise --max-grammar-compile-seconds"

_FUNCTION = "vllm_structured.validation:violation_finder"


class AnswerValidator:
    """Safe on any thread."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self._fast = WorkerPool(_FUNCTION, seconds=FAST_SECONDS, max_workers=4)
        self._slow = WorkerPool(_FUNCTION, seconds=seconds, max_workers=2, max_wait=seconds)

    def find(self, schema: str, text: str) -> str | None:
        """How `text` breaks `schema`, if it does. Raises a ValueError if that can't be told."""
        try:
            with suppress(TimeLimitError):
                return self._fast.call(schema, text)
            return self._slow.call(schema, text)
        except TimeLimitError:
            problem = f"it did not validate the answer in {self._seconds} s. {REMEDY}"
        except CrashError:
            problem = "it is too complex to validate an answer against"
        raise ValueError(problem)

    def close(self) -> None:
        self._fast.close()
        self._slow.close()
