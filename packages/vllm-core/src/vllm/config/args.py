"""Every engine argument, as users write it."""

# ruff: noqa: RUF009 (the calls make dataclass fields)

import argparse
import logging
import os
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

from vllm import checks
from vllm.config import EngineConfig, ModelConfig, PoolerConfig, StructuredOutputsConfig, options
from vllm.config.hub import ModelFiles
from vllm.config.options import option
from vllm.config.training_args import TrainingArgs
from vllm.config.upstream_args import UpstreamArgs
from vllm.exceptions import VLLMValidationError
from vllm.process.startup import importing, prepare_process

logger = logging.getLogger(__name__)

DTYPES = {
    "auto": "auto",
    "half": "float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "float32": "float32",
}


@dataclass
class EngineArgs(TrainingArgs, UpstreamArgs):
    """The keywords of `LLM` and the flags of every command. None always means the default."""

    # The model.
    model: str = option("Qwen/Qwen3-0.6B", "The model: a hub name, a folder or a GGUF file.")
    _: KW_ONLY
    revision: str | None = option(None, "The model's branch, tag or commit on the hub.")
    code_revision: str | None = option(None, "The revision of the model's remote code.")
    download_dir: str | None = option(None, "The folder for downloaded models.")
    hf_token: Any = option(None, "A token for the hub, in place of HF_TOKEN.", secret=True)
    served_model_name: Any = option(
        None, "The model's name in the API, or a list of names.", flag=False
    )
    trust_remote_code: bool = option(False, "Run code that comes with the model.")
    tokenizer: str | None = option(None, "The tokenizer's hub name or folder, if not the model's.")
    tokenizer_revision: str | None = option(None, "The tokenizer's revision, if not the model's.")
    tokenizer_mode: str = option(
        "auto", "The tokenizer's format: auto, hf (Transformers'), or a plugin's."
    )
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: take and return token ids only.")
    dtype: Any = option("auto", "The dtype of weights and activations.", choices=tuple(DTYPES))
    quantization: str | None = option(
        None, "The quantization method. Default: the checkpoint's.", short="-q"
    )
    config_format: str = option(
        "auto", "The config's format: auto, hf (config.json), or a plugin's."
    )
    load_format: str = option(
        "auto", "The weights' format: auto, safetensors, pt, dummy, or a plugin's, such as gguf."
    )
    model_loader_extra_config: dict | None = option(
        None, "Settings for the loader of --load-format."
    )
    max_model_len: int | str | None = option(
        None,
        "The context length, prompt plus output. Default: the model's, or what fits in memory.",
    )
    hf_overrides: Callable[[Any], Any] | dict | None = option(
        None, "Values that replace those of config.json.", flag_type=dict
    )
    rope_scaling: dict | None = option(None, "Replaces the model's RoPE scaling.")
    rope_theta: float | None = option(None, "Replaces the model's RoPE base.")
    generation_config: str = option(
        "auto", "Where sampling defaults come from: auto (the model), vllm (nowhere) or a folder."
    )
    override_generation_config: dict | None = option(
        None, "Sampling defaults that override those of --generation-config."
    )
    model_impl: str = option(
        "auto",
        "The model's implementation. auto falls back to Transformers' if no plugin has one.",
        choices=("auto", "vllm", "transformers"),
    )
    seed: int = option(0, "The seed for requests that have none.", low=checks.INT64_MIN)

    # The cache.
    gpu_memory_utilization: float | None = option(None, "The fraction of device memory to use.")
    kv_cache_memory_bytes: int | None = option(
        None, "The KV cache's size, in place of --gpu-memory-utilization."
    )
    kv_cache_dtype: str = option(
        "auto",
        "The KV cache's dtype. auto is the model's, and fp8 is fp8_e4m3.",
        choices=("auto", "fp8", "fp8_e4m3", "fp8_e5m2"),
    )
    num_gpu_blocks_override: int | None = option(None, "The KV cache's size, in blocks.")
    block_size: int | None = option(None, "Tokens in a KV cache block: a power of two.")
    enable_prefix_caching: bool = option(True, "Reuse the KV cache of shared prompt prefixes.")

    # Scheduling.
    max_num_seqs: int | None = option(None, "The most sequences that run at once.")
    max_num_batched_tokens: int | None = option(None, "The most tokens in one step.")
    streaming_step_tokens: int | None = option(
        None,
        "The token budget of a step while a stream decodes, unless prompts pile up. 0: no limit.",
        low=0,
    )
    enable_chunked_prefill: bool = option(True, "Split a long prefill over several steps.")
    scheduling_policy: str = option(
        "fcfs", "The order in which waiting requests are scheduled.", choices=("fcfs", "priority")
    )
    async_scheduling: bool | None = option(None, "Schedule each step while the one before runs.")

    # The device.
    device: str = option(
        "auto", "The platform, such as cuda or cpu. auto takes the best available."
    )
    attention_backend: str | None = option(
        None, "The attention backend. Default: the platform's choice."
    )
    enforce_eager: bool = option(False, "Capture no CUDA graphs: a quicker start and slower steps.")
    max_cudagraph_capture_size: int | None = option(None, "The most tokens in a CUDA graph.", low=0)
    enable_sleep_mode: bool = option(False, "Has no effect: sleep mode is always available.")

    # Several devices.
    tensor_parallel_size: int = option(1, "The number of ranks that shard each layer.", short="-tp")
    pipeline_parallel_size: int = option(1, "The number of pipeline stages.", short="-pp")
    data_parallel_size: int = option(
        1, "The number of engine replicas behind one server.", short="-dp"
    )
    enable_expert_parallel: bool = option(
        False, "Give each rank whole experts, in place of a shard of each.", short="-ep"
    )
    distributed_executor_backend: str | None = option(
        None, "The executor: uni, mp, ray or a plugin's."
    )
    worker_use_ray: bool = option(False, "An older spelling of --distributed-executor-backend ray.")
    disable_custom_all_reduce: bool = option(
        False, "Use the platform's library, such as NCCL, for every all-reduce."
    )

    # Structured output and reasoning.
    structured_outputs_config: StructuredOutputsConfig | dict | None = option(
        None,
        "Structured output's backend, disable_any_whitespace and reasoning_parser.",
        flag_type=dict,
    )
    guided_decoding_backend: str | None = option(
        None, "An older spelling of --structured-outputs-config.backend."
    )
    guided_decoding_disable_any_whitespace: bool | None = option(
        None, "An older spelling of --structured-outputs-config.disable_any_whitespace."
    )
    reasoning_parser: str | None = option(
        None, "The reasoning parser, or none. A server's chat template chooses by default."
    )
    reasoning_config: dict | None = option(
        None, "Another spelling of --reasoning-parser, as its key reasoning_parser."
    )
    reasoning_parser_plugin: str | None = option(
        None, "A Python file that registers a reasoning parser."
    )

    # LoRA.
    enable_lora: bool = option(False, "Let requests name LoRA adapters.")
    max_loras: int = option(1, "The most LoRA adapters in one step.")
    max_lora_rank: int = option(16, "The highest rank that a LoRA adapter may have.")
    max_cpu_loras: int | None = option(
        None, "The most LoRA adapters in host memory. Default: --max-loras."
    )

    # Speculative decoding.
    speculative_config: dict | None = option(
        None, "Speculative decoding's method, model, num_speculative_tokens and options."
    )
    spec_method: str | None = option(
        None, "The speculative decoding method: ngram, draft_model or eagle3."
    )
    spec_model: str | None = option(None, "The draft model for speculative decoding.")
    spec_tokens: int | None = option(
        None, "The most draft tokens for a request in one step.", low=0
    )
    speculative_model: str | None = option(
        None, "An older spelling of --spec-model, which also takes [ngram]."
    )
    num_speculative_tokens: int | None = option(None, "An older spelling of --spec-tokens.", low=0)
    ngram_prompt_lookup_max: int | None = option(
        None, "The longest n-gram that the ngram proposer matches.", low=0
    )
    ngram_prompt_lookup_min: int | None = option(
        None, "The shortest n-gram that the ngram proposer matches.", low=0
    )

    # Embedding and classifying.
    runner: str = option(
        "auto",
        "Whether the model generates text, or pools its hidden states.",
        choices=("auto", "generate", "pooling"),
    )
    convert: str = option(
        "auto",
        "Run the model as an embedding model or a classifier.",
        choices=("auto", "none", "embed", "classify"),
    )
    task: str = option(
        "auto",
        "An older spelling of --runner and --convert.",
        choices=("auto", "generate", "embed", "embedding", "classify", "score"),
    )
    pooler_config: dict | None = option(
        None, "Overrides the model's pooling_type and use_activation."
    )
    override_pooler_config: dict | None = option(None, "An older spelling of --pooler-config.")

    # Images, video and audio.
    language_model_only: bool = option(False, "Take only text, and load no encoder.")
    limit_mm_per_prompt: dict | None = option(
        None, 'The most of each in one prompt, as {"image": N, "video": N, "audio": N}.'
    )
    mm_processor_kwargs: dict | None = option(None, "The processor's settings, such as max_pixels.")
    allowed_local_media_path: str | None = option(None, "A folder that file: URLs may read from.")
    allowed_media_domains: list | None = option(None, "Hosts that media may be fetched from.")
    max_image_pixels: int | None = option(
        None, "The most pixels in an image, before it is resized."
    )
    max_image_bytes: int | None = option(None, "The largest image file, in bytes.")
    max_image_fetch_seconds: int | None = option(None, "The longest wait for a media URL.")
    max_audio_bytes: int | None = option(None, "The largest audio file, in bytes.")
    max_audio_seconds: int | None = option(None, "The longest audio file.")
    max_video_bytes: int | None = option(None, "The largest video file, in bytes.")
    max_video_seconds: int | None = option(None, "The longest video.")
    max_video_frames: int | None = option(None, "The most frames of a video that a model gets.")

    # Limits on one request.
    max_logprobs: int | None = option(None, "The most logprobs for a position. -1: all.", low=-1)
    max_n_sequences: int | None = option(None, "The most completions (n) for one prompt.")
    max_beam_width: int | None = option(None, "The most beams in a beam search.")
    max_stop_strings: int | None = option(
        None, "The most stop strings in a request, and the most stop token ids."
    )
    max_stop_string_len: int | None = option(None, "The longest stop string or bad word.")
    max_bad_words: int | None = option(None, "The most bad_words in a request.")
    max_grammar_bytes: int | None = option(None, "The largest schema, regex, choice or grammar.")
    max_schema_depth: int | None = option(None, "The deepest nesting in a schema's JSON.")
    max_grammar_compile_seconds: int | None = option(
        None, "The longest wait for a grammar to compile."
    )

    disable_log_stats: bool = option(False, "Log no periodic statistics when serving.")

    def __post_init__(self) -> None:
        if self.dtype is not None:
            self.dtype = str(self.dtype).removeprefix("torch.").lower()
        if self.device is not None:
            self.device = str(self.device)
        if isinstance(self.max_model_len, str):
            try:
                self.max_model_len = options.human_int(self.max_model_len)
            except argparse.ArgumentTypeError:
                checks.refuse("max_model_len", self.max_model_len, "an integer or 'auto'")
        for name in "pooler_config", "override_pooler_config":
            if isinstance(value := getattr(self, name), PoolerConfig):
                setattr(self, name, dict(vars(value)))
        if self.max_model_len == -1:
            self.max_model_len = None
        if not isinstance(token := self.hf_token, bool | None):
            if not (isinstance(token, str) and re.fullmatch(r"\s*[!-~]*\s*", token)):
                message = "hf_token must be True, False or a token: one word of ASCII."
                raise VLLMValidationError(message, parameter="hf_token")  # Without its value.
            self.hf_token = token.strip() or None
        self.check_training_args()
        options.normalize(self)
        if (share := self.gpu_memory_utilization) is not None:
            checks.number("gpu_memory_utilization", share, 0, 1, open_low=True)
        if self.block_size is not None and self.block_size.bit_count() != 1:
            checks.refuse("block_size", self.block_size, "a power of two")

    @property
    def files(self) -> ModelFiles:
        name = os.path.expanduser(self.model)
        return ModelFiles(name, self.revision, self.download_dir, self.hf_token)

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        options.add_flags(cls, parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{field.name: getattr(args, field.name, None) for field in fields(cls)})  # type: ignore[arg-type]

    @importing()
    def create_model_config(self) -> ModelConfig:
        """Read the model's configuration. This loads no weights."""
        from vllm.config.resolve import resolve_model_config

        prepare_process()
        return resolve_model_config(replace(self))  # A copy, checked again in case of changes.

    @importing()
    def create_engine_config(self, serving: bool = False) -> EngineConfig:
        """Settle every value. `serving` picks defaults for requests that arrive over time."""
        prepare_process()
        args = replace(self)
        if refused := options.refusals(args):
            raise refused[0]
        if names := options.without_effect(args):
            logger.warning("These arguments have no effect here: %s.", ", ".join(names))
        from vllm.config.resolve import resolve_engine_config

        return resolve_engine_config(args, serving)


@dataclass(kw_only=True)
class AsyncEngineArgs(EngineArgs):
    enable_log_requests: bool = option(False, "Log each request's id and parameters.")
    disable_log_requests: bool | None = option(
        None, "An older spelling of --no-enable-log-requests."
    )
    max_log_len: int | None = option(None, "The most characters of a prompt to log.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.disable_log_requests is not None:
            self.enable_log_requests = not self.disable_log_requests
