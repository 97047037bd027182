"""A quantization method reads its format as the tool that wrote it does."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from safetensors.torch import save_file
from torch import Tensor

from vllm.library.llm import LLM
from vllm.testing.case import TINY, greedy, random_model, random_prompts, start


@dataclass
class QuantizedCase:
    model: str
    prompt: list[int]  # Of at most 126 tokens.
    logits: Tensor  # [len(prompt), vocabulary], from the tool's own model.
    tolerance: float = 0.005  # On `logits_error`.
    arguments: Mapping[str, Any] = field(default_factory=dict)  # For every engine.

    def start(self, **arguments: Any) -> LLM:
        defaults = {"skip_tokenizer_init": True, "max_logprobs": -1, "max_num_seqs": 2}
        defaults |= {"max_model_len": 128, "kv_cache_memory_bytes": 2**22}
        return start(self.model, **{**defaults, **self.arguments, **arguments})


def all_logprobs(llm: LLM, prompt: list[int]) -> Tensor:
    """[len(prompt), vocabulary]. All but the last row come from one step, and that from its own."""
    size = llm.llm_engine.model_config.vocab_size
    request = greedy(2, prompt_logprobs=size, logprobs=size, logit_bias={prompt[-1]: 100})
    (output,) = llm.generate([prompt[:-1]], request, use_tqdm=False)
    rows: list[Any] = [*(output.prompt_logprobs or ()), *(output.outputs[0].logprobs or ())]
    return torch.tensor([[row[token].logprob for token in range(size)] for row in rows[1:]])


def logits_error(actual: Tensor, logits: Tensor) -> float:
    """The worst row's distance, relative to the spread of its logits."""
    actual, logits = (rows - rows.mean(1, keepdim=True) for rows in (actual, logits))
    return ((actual - logits).norm(dim=1) / logits.norm(dim=1)).max().item()


class QuantizationSuite:
    """Set `settings` and `quantize`, or override the fixture `case` to use a tool's checkpoint."""

    settings: ClassVar[Mapping[str, Any]]  # The `quantization_config`, with its `quant_method`.
    tolerance: ClassVar[float] = QuantizedCase.tolerance
    arguments: ClassVar[Mapping[str, Any]] = {}  # For every engine.

    def quantize(self, weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """What the format stores for a weight [outputs, inputs], and the weight that it means."""
        raise NotImplementedError

    @pytest.fixture
    def case(self, tmp_path: Path) -> QuantizedCase:
        """A tiny decoder, with every linear layer quantized but the head."""
        model = random_model(TINY | {"hidden_size": 128, "intermediate_size": 256})
        model.requires_grad_(False).save_pretrained(tmp_path)
        tensors = model.state_dict()
        for name, module in model.model.named_modules(prefix="model"):
            if isinstance(module, torch.nn.Linear):
                stored, module.weight.data = self.quantize(tensors.pop(f"{name}.weight"))
                tensors |= {f"{name}.{kind}": each.contiguous() for kind, each in stored.items()}
        save_file(tensors, tmp_path / "model.safetensors")
        config = json.loads((tmp_path / "config.json").read_text())
        config["quantization_config"] = dict(self.settings)
        (tmp_path / "config.json").write_text(json.dumps(config))
        (prompt,) = random_prompts(24)
        logits = model(torch.tensor([prompt])).logits[0]
        return QuantizedCase(str(tmp_path), prompt, logits, self.tolerance, self.arguments)

    def test_logits(self, case: QuantizedCase) -> None:
        with case.start() as llm:
            assert logits_error(all_logprobs(llm, case.prompt), case.logits) < case.tolerance
            kernels = llm.llm_engine.info.kernels
        assert any(line.startswith("QuantizedLinearOp") for line in kernels), "all was dequantized"

    def test_dummy_weights(self, case: QuantizedCase) -> None:
        """`vllm plugins MODEL` and the benchmarks build a model from its config alone."""
        with case.start(load_format="dummy") as llm:
            assert all_logprobs(llm, case.prompt[:3]).isfinite().all()
