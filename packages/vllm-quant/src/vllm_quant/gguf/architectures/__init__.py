"""The architectures that load, by the names that files give them."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm.api import CheckpointError
from vllm_quant.gguf.architectures import deepseek, gemma, lfm2, llama, nemotron, qwen
from vllm_quant.gguf.architectures.base import Architecture
from vllm_quant.gguf.header import Header

ARCHITECTURES: dict[str, type[Architecture]] = {
    "deepseek2": deepseek.Deepseek2,
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3,
    "gemma4": gemma.Gemma4,
    "glm4moe": deepseek.Glm4Moe,
    "gpt-oss": llama.GptOss,
    "gpt2": llama.Gpt2,
    "lfm2": lfm2.Lfm2,
    "lfm2moe": lfm2.Lfm2Moe,
    "llama": llama.Llama,
    "minimax-m2": llama.MiniMaxM2,
    "mistral3": llama.Mistral3,
    "nemotron_h": nemotron.NemotronH,
    "nemotron_h_moe": nemotron.NemotronH,
    "phi3": llama.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen2moe": qwen.Qwen2Moe,
    "qwen3": qwen.Qwen3,
    "qwen35": qwen.Qwen3_5,
    "qwen35moe": qwen.Qwen3_5Moe,
    "qwen3moe": qwen.Qwen3Moe,
    "qwen3next": qwen.Qwen3Next,
}


@contextmanager
def architecture_of(header: Header) -> Iterator[Architecture]:
    """Within it, values that make no sense together are blamed on the file."""
    if (name := str(header.need("general.architecture"))) not in ARCHITECTURES:
        raise CheckpointError(
            f"{header.path} has the architecture {name!r:.100}. Supported in GGUF: "
            f"{', '.join(ARCHITECTURES)}. Use the model's safetensors."
        )
    lacking = {
        "attends in both directions": header.values.get(f"{name}.attention.causal") is False,
        "has weights under a Hadamard transform": any(".hadamard." in key for key in header.values),
    }
    for trait in filter(lacking.get, lacking):
        raise CheckpointError(
            f"{header.path} {trait}, which isn't supported in GGUF. Use the model's safetensors."
        )
    try:
        yield ARCHITECTURES[name](header)
    except CheckpointError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The header of {header.path} doesn't describe a {name} model. Convert the model "
            f"again. The cause: {error}"
        ) from error
