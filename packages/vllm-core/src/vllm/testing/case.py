"""A checkpoint to test on, with its oracle."""

import random
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from vllm.library.llm import LLM
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.testing.oracle import Oracle, model_class

VOCAB_SIZE = 384
# The config values that a test leaves out.
TINY = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def random_model(values: Mapping[str, Any]) -> Any:
    """A float32 Transformers model in which every tensor matters, norms and biases included."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(**deepcopy(dict(values)))  # It edits nested dicts.
    model = model_class(config).from_config(config, dtype=torch.float32)
    generator, spread = (
        torch.Generator().manual_seed(0),
        config.get_text_config().hidden_size ** 0.5,
    )
    for name, tensor in model.named_parameters():
        is_norm = tensor.ndim == 1 and name.endswith("weight")
        tensor.data.normal_(float(is_norm), 1.2 / spread, generator=generator)
    return model.eval()


def random_checkpoint(folder: Path, **config: Any) -> str:
    """Write a tiny model with random weights, and a tokenizer with a token for each byte."""
    random_model(TINY | config).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def save_tokenizer(folder: Path | str, special_tokens: Sequence[str] = ()) -> Any:
    """BOS, EOS and the 256 bytes, and then `special_tokens`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def random_prompts(*lengths: int, seed: int = 0, vocab_size: int = VOCAB_SIZE) -> list[list[int]]:
    rng = random.Random(seed)
    return [[rng.randrange(4, vocab_size) for _ in range(length)] for length in lengths]


def greedy(max_tokens: int = 8, **values: Any) -> SamplingParams:
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, **values}, max_tokens=max_tokens)


def start(model: Any, **arguments: Any) -> LLM:
    """In float32, with a small cache, and with only small graphs, for a quick start."""
    defaults = {"dtype": "float32", "kv_cache_memory_bytes": 2**27, "max_cudagraph_capture_size": 4}
    return LLM(str(model), **{**defaults, **arguments})


@dataclass
class ModelCase:
    model: str  # A folder or a hub name.
    oracle: Oracle
    # Longest first, and with no block in common. By default, past a small window.
    prompts: list[list[int]] = field(default_factory=lambda: random_prompts(210, 47, 16, 1))
    new_tokens: int = 20
    context: int = 256
    tolerance: float = 1e-3  # On logprobs.
    arguments: Mapping[str, Any] = field(default_factory=dict)  # For every engine.

    @classmethod
    def tiny(cls, folder: Path, config: Mapping[str, Any], **fields: Any) -> Self:
        model = random_checkpoint(folder, **config)
        return cls(model, Oracle(model, fields.get("context", cls.context)), **fields)

    def start(self, **arguments: Any) -> LLM:
        return start(self.model, **{"max_model_len": self.context, **self.arguments, **arguments})

    def check(self, llm: LLM, prompts: list[list[int]], **values: Any) -> list[RequestOutput]:
        """Generate greedily, with `values` for `SamplingParams`, and hold that to the oracle."""
        params = greedy(self.new_tokens, logprobs=3, **values)
        outputs = llm.generate(prompts, params, use_tqdm=False)
        for prompt, output in zip(prompts, outputs, strict=True):
            assert output.prompt_token_ids == prompt
            assert len(output.outputs[0].logprobs or ()) == self.new_tokens
            assert (output.prompt_logprobs is None) == ("prompt_logprobs" not in values)
            self.oracle.check(output, self.tolerance)
        return outputs
