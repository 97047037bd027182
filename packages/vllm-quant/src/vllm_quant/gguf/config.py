"""From a header's values to the contents of Transformers' config files."""

from typing import Any

from vllm_quant.gguf.architectures import architecture_of
from vllm_quant.gguf.header import Header
from vllm_quant.gguf.special_tokens import SpecialTokens
from vllm_quant.gguf.tensors import Stored

# The header's names for sampling's defaults, and those of Transformers.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_config(header: Header) -> dict[str, Any]:
    with architecture_of(header) as architecture:
        embedding, specials = Stored.find(header, "token_embd.weight"), SpecialTokens(header)
        return architecture.config() | {
            "architectures": [architecture.model_class],
            "model_type": architecture.model_type,
            "dtype": {"F32": "float32", "F16": "float16"}.get(embedding.entry.type, "bfloat16"),
            "vocab_size": embedding.shape[0],
            "tie_word_embeddings": "output.weight" not in header.tensors,
            "bos_token_id": specials.role("bos"),
            "eos_token_id": specials.ends() or None,
            "pad_token_id": None,
            "quantization_config": {"quant_method": "gguf"},
        }


def generation_config(header: Header) -> dict[str, Any]:
    stored = {name: header.values.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in stored.items() if value is not None}
