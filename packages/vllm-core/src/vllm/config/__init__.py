"""The engine's settings, resolved once from `EngineArgs` and then frozen."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from vllm.config.hub import ModelFiles
from vllm.config.sentence_transformers import SavedSettings

if TYPE_CHECKING:
    import torch


class PoolerConfig(SimpleNamespace):
    """The argument `pooler_config`, for those who would rather not pass a dict."""


class WeightTransferConfig(SimpleNamespace):
    """Likewise, for `weight_transfer_config`."""


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    task: str  # "embed", "classify" or "token_classify".
    methods: tuple[str, ...]  # As sentence-transformers names them, or "all" for every token's.
    layers: tuple[tuple[str, str], ...] = ()  # Then each "Dense" or "Normalize", with its folder.
    # For a decoder that classifies with its own head: each label's token. A label's logit is its
    # token's, less that of any `baseline_token`, as in "yes" less "no".
    label_tokens: tuple[int, ...] = ()
    baseline_token: int | None = None
    size: int = 0  # Of the result: features, or labels.
    activation: str  # Last of all: "normalize", "softmax", "sigmoid" or "identity".
    use_activation: bool = True  # Unless a request says.
    include_prompt: bool = True  # Whether the tokens of a saved prompt are pooled with the text's.
    saved: SavedSettings = field(default_factory=SavedSettings)
    whole_prompts: bool = False  # A prompt's tokens must all be computed in one step.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model: str  # A hub name, a folder or a file.
    hf_config: Any  # The model's `transformers.PreTrainedConfig`.
    architecture: str  # Its name in the model registry.
    vocab_size: int
    dtype: torch.dtype
    max_model_len: int
    shrink_to_fit: bool  # The user gave no length, so the cache's size may lower it.
    quantization: str | None = None
    load_format: str = "auto"
    model_loader_extra_config: dict[str, Any] = field(default_factory=dict)
    revision: str | None = None
    download_dir: str | None = None
    seed: int = 0
    logprobs_mode: str = "raw_logprobs"
    trust_remote_code: bool = False
    code_revision: str | None = None
    tokenizer: str | None = None  # A hub name or a folder. None with `skip_tokenizer_init`.
    tokenizer_revision: str | None = None
    tokenizer_mode: str = "auto"
    eos_token_ids: frozenset[int] = frozenset()  # Besides the tokenizer's.
    default_sampling: dict[str, Any] = field(default_factory=dict)  # `SamplingParams` keywords.
    pooling: PoolingConfig | None = None  # If it embeds or classifies, and doesn't generate.
    hf_token: str | bool | None = field(default=None, repr=False)
    served_model_name: str = ""  # What metrics and replies call it.

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.model, self.revision, self.download_dir, self.hf_token)


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    block_size: int
    enable_prefix_caching: bool = True
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    kv_cache_dtype: str = "auto"


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    streaming_step_tokens: int = 0  # A tighter limit while a stream decodes, or 0 for none.
    enable_chunked_prefill: bool = True
    policy: str = "fcfs"
    async_scheduling: bool = False  # Plan each step while the device runs the one before.

    def step_tokens(self, max_model_len: int) -> int:
        """The most tokens in one step."""
        whole_prompt = 0 if self.enable_chunked_prefill else max_model_len
        maximum = max(self.max_num_batched_tokens, whole_prompt)
        return min(maximum, self.max_num_seqs * max_model_len)


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    platform: str
    executor: str = "uni"
    attention_backend: str | None = None
    enforce_eager: bool = False
    max_cudagraph_capture_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    disable_custom_all_reduce: bool = False
    worker_extension_cls: str | None = None
    weight_transfer_config: dict[str, Any] | None = None
    replica: int | None = None  # Which of the `data_parallel_size` an engine is, if there are many.

    @property
    def world_size(self) -> int:
        """The ranks of one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def devices(self) -> int:
        return self.world_size * self.data_parallel_size


@dataclass(frozen=True, kw_only=True)
class LoRAConfig:
    max_loras: int  # Slots on the device, and so adapters in one step.
    max_lora_rank: int
    max_cpu_loras: int  # Adapters kept in host memory, besides those of unfinished requests.


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str  # A proposer's name.
    num_speculative_tokens: int
    adaptive: bool  # Propose draft tokens only where that is measured to pay.
    disable_by_batch_size: int
    options: dict[str, Any] = field(default_factory=dict)  # The proposer's own.
    model_config: ModelConfig | None = None  # Of its model, if it runs one.


@dataclass(frozen=True, kw_only=True)
class RequestLimits:
    """The most that one request may ask for."""

    max_logprobs: int = 20  # -1 is the whole vocabulary.
    max_n_sequences: int = 16384
    max_beam_width: int = 128
    max_stop_strings: int = 256  # Also bounds `stop_token_ids`.
    max_stop_string_len: int = 1024  # Also bounds each of `bad_words`.
    max_bad_words: int = 1024
    max_grammar_bytes: int = 256 * 1024  # Of a schema, regex, choice or grammar.
    max_schema_depth: int = 64
    max_grammar_compile_seconds: int = 10


@dataclass(frozen=True, kw_only=True)
class MediaConfig:
    limit_mm_per_prompt: dict[str, int] = field(  # By modality.
        default_factory=lambda: {"image": 256, "video": 16, "audio": 64}
    )
    max_image_pixels: int = 80_000_000  # Pillow starts to warn a little above this.
    max_image_bytes: int = 2**26
    max_image_fetch_seconds: int = 10
    max_audio_bytes: int = 2**26
    max_audio_seconds: int = 3600
    max_video_bytes: int = 2**28
    max_video_seconds: int = 600
    max_video_frames: int = 768  # Of those that a model is given.
    # From `media_io_kwargs`. The frames that a model chooses of a file are thinned out to these.
    video_num_frames: int | None = None
    video_fps: float | None = None
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    allowed_local_media_path: str = ""  # With its links resolved.
    allowed_media_domains: tuple[str, ...] = ()  # In lower case.


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsConfig:
    backend: str = "auto"
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False  # They are off unless a schema allows them.
    disable_fallback: bool = False  # No backend falls back on another.
    reasoning_parser: str | None = None


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model_config: ModelConfig
    cache_config: CacheConfig
    scheduler_config: SchedulerConfig
    device_config: DeviceConfig
    parallel_config: ParallelConfig = ParallelConfig()
    limits: RequestLimits = RequestLimits()
    lora_config: LoRAConfig | None = None
    speculative_config: SpeculativeConfig | None = None
    media_config: MediaConfig = field(default_factory=MediaConfig)
    structured_outputs_config: StructuredOutputsConfig = StructuredOutputsConfig(backend="guidance")

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step."""
        return self.scheduler_config.step_tokens(self.model_config.max_model_len)
