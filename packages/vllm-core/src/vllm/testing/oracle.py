"""What Transformers says that a model's output should be."""

from collections.abc import Callable, Sequence
from typing import Any

import pytest
import torch
from torch import Tensor

from vllm.layers.rope import original_length
from vllm.outputs import RequestOutput


def model_class(config: Any) -> Any:
    import transformers

    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


class Oracle:
    """A float32 Transformers model, run on whole sequences with no cache.

    Past its original length, a RoPE scaling that depends on the length is fixed at that for
    `max_model_len`, if it is given.
    For a model that Transformers lacks, override `__init__` and `logits`.
    """

    original_length: int | None = None  # Of such a scaling.

    def __init__(
        self, model: Any, max_model_len: int | None = None, device: str = "cpu", **overrides: Any
    ) -> None:
        from transformers import AutoConfig

        self.model = (
            model_class(AutoConfig.from_pretrained(model))
            .from_pretrained(model, dtype=torch.float32, attn_implementation="eager", **overrides)
            .to(device)
        )
        self.pad_to = max_model_len or 0
        config = self.model.config.get_text_config()
        if "rope_type" in (getattr(config, "rope_parameters", None) or ()):
            self.original_length = original_length(config)

    @torch.inference_mode()
    def logits(self, ids: Sequence[int]) -> Tensor:
        """[len(ids), vocabulary]: row i scores the token after position i."""
        padding = self.pad_to - len(ids)
        if self.original_length and len(ids) <= self.original_length:
            padding = 0
            self.model(torch.tensor([ids[:1]], device=self.model.device))  # Forgets a longer one.
        batch = torch.tensor([[*ids, *[0] * padding]], device=self.model.device)
        return self.model(batch, use_cache=False, **self.inputs(batch)).logits[0, : len(ids)].cpu()

    def inputs(self, batch: Tensor) -> dict[str, Tensor]:
        """What the model takes besides the tokens."""
        return {}

    def logprobs(self, ids: Sequence[int]) -> Tensor:
        return self.logits(ids).log_softmax(-1)

    def generated_logprobs(self, prompt: list[int], tokens: list[int]) -> Tensor:
        """As `logprobs`, if the prompt is read at once and then each token in turn."""
        rows, short = self.logprobs(prompt + tokens), self.original_length or 0
        if len(prompt) <= short < len(rows):
            return torch.cat([self.logprobs((prompt + tokens)[:short]), rows[short:]])
        return rows

    def greedy(
        self,
        prompt: list[int],
        count: int,
        edit: Callable[[list[int], Tensor], Tensor] = lambda output, logits: logits,
    ) -> list[int]:
        output: list[int] = []
        for _ in range(count):
            output.append(int(edit(output, self.logits(prompt + output)[-1].clone()).argmax()))
        return output

    def check(self, output: RequestOutput, tolerance: float = 2e-4, greedy: bool = True) -> None:
        """Hold a request's output to this model: its tokens, and any logprobs that it has."""
        prompt = list(output.prompt_token_ids or ())
        for completion in output.outputs:
            tokens = list(completion.token_ids)
            assert tokens
            expected = self.generated_logprobs(prompt, tokens)
            rows = expected[len(prompt) - 1 : -1]
            if greedy:  # Only a tie, within the tolerance, may go either way.
                shortfall = rows.amax(-1) - rows[range(len(tokens)), tokens]
                assert shortfall.max() <= tolerance, (tokens, rows.argmax(-1).tolist())
            if completion.logprobs is not None:
                _check_scores(completion.logprobs, tokens, rows, tolerance)
        if output.prompt_logprobs is not None:
            assert output.prompt_logprobs[0] is None
            rows = expected[: len(prompt) - 1]
            _check_scores(output.prompt_logprobs[1:], prompt[1:], rows, tolerance)


def _check_scores(positions: Any, tokens: list[int], rows: Tensor, tolerance: float) -> None:
    for position, token, row in zip(positions, tokens, rows, strict=True):
        assert next(iter(position)) == token
        for candidate, entry in position.items():
            assert entry.logprob == pytest.approx(row[candidate].item(), abs=tolerance)
            surely_above = (row > row[candidate] + 2 * tolerance).sum()
            assert surely_above < entry.rank <= (row >= row[candidate] - 2 * tolerance).sum()
