"""Validates finished answers in helper processes, where slow ones don't hold up quick ones."""

from contextlib import suppress

from vllm_structured.helpers import CrashError, Helpers, TimeLimitError

QUICK_SECONDS = 0.25  # An answer that takes longer starts again among the slow ones.
REMEDY = "Make it simpler, or raise --max-grammar-compile-seconds"

_FUNCTION = "vllm_structured.validation:breach_finder"


class BreachFinder:
    """Safe on any thread."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self._quick = Helpers(_FUNCTION, seconds=QUICK_SECONDS, most=4)
        self._slow = Helpers(_FUNCTION, seconds=seconds, most=2, longest_wait=seconds)

    def find(self, schema: str, text: str) -> str | None:
        """How `text` breaks `schema`, if it does. Raises a ValueError if that can't be told."""
        try:
            with suppress(TimeLimitError):
                return self._quick.call(schema, text)
            return self._slow.call(schema, text)
        except TimeLimitError:
            problem = f"it did not validate the answer in {self._seconds} s. {REMEDY}"
        except CrashError:
            problem = "it is too complex to validate an answer against"
        raise ValueError(problem)

    def close(self) -> None:
        self._quick.close()
        self._slow.close()
