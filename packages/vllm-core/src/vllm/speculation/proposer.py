"""What a plugin of the kind `proposers` implements."""

from collections.abc import Mapping
from typing import Any, ClassVar

from vllm import checks


class Proposer:
    """Proposes one request's draft tokens, on the host. A `Drafter` runs a model instead.

    Draft tokens change only the speed, never the output.
    """

    runs_model: ClassVar[bool] = False
    in_target: ClassVar[bool] = False  # Whether the target's checkpoint holds that model.
    reads_target: ClassVar[bool] = False  # Its layers or states, which a pipeline spreads out.
    # Of its latest draft, if some are surer than others. Each bucket has its own acceptance rate.
    confidence_bucket: int = 0

    def __init__(self, options: Mapping[str, Any]) -> None:
        """`options` are those that `check_options` returned."""

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Check the keys of `speculative_config` that the engine doesn't know, and add defaults."""
        for key in options:
            checks.refuse("speculative_config", key, "free of keys that its method doesn't take")
        return options

    def propose(self, tokens: list[int], max_tokens: int) -> list[int]:
        """Up to `max_tokens` to follow `tokens`: the prompt and the output, which only grows."""
        raise NotImplementedError
