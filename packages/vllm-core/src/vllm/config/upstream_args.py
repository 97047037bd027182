"""Upstream's engine arguments that do nothing here. Each is refused, or passed over."""

# ruff: noqa: RUF009 (the calls make dataclass fields)

from dataclasses import dataclass

from vllm.config.options import ignored, unsupported


@dataclass(kw_only=True)
class UpstreamArgs:
    # Refused, unless they ask for nothing.
    cpu_offload_gb: float = unsupported(0, "weight offloading")
    return_sampling_mask: bool = unsupported(False, "record of the tokens that filters left")
    image_input_type: str | None = unsupported(None, "input of pixel values or image features")
    image_token_id: int | None = unsupported(None, "input of pixel values or image features")
    image_input_shape: str | None = unsupported(None, "input of pixel values or image features")
    image_feature_size: int | None = unsupported(None, "input of pixel values or image features")
    enable_prompt_embeds: bool = unsupported(False, "prompt embeddings")
    kv_transfer_config: dict | None = unsupported(None, "cache transfer")
    logits_processors: list | None = unsupported(None, "logits processors for a whole engine", [])

    # Accepted, with one warning.
    swap_space: float | None = ignored()
    max_context_len_to_capture: int | None = ignored()
    max_seq_len_to_capture: int | None = ignored()
    compilation_config: dict | None = ignored(short="-cc")
    optimization_level: str | None = ignored(short="-O")
    engine_use_ray: bool = ignored(False)
    ray_workers_use_nsight: bool = ignored(False)
    fully_sharded_loras: bool = ignored(False)
    lora_extra_vocab_size: int | None = ignored()
    enable_reasoning: bool | None = ignored()
    use_v2_block_manager: bool | None = ignored()
    num_scheduler_steps: int | None = ignored()
    num_lookahead_slots: int | None = ignored()
    scheduler_delay_factor: float | None = ignored()
    preemption_mode: str | None = ignored()
    disable_async_output_proc: bool = ignored(False)
    tokenizer_pool_size: int | None = ignored()
    use_tqdm_on_load: bool | None = ignored()
    max_parallel_loading_workers: int | None = ignored()
    disable_cascade_attn: bool | None = ignored()
    max_num_partial_prefills: int | None = ignored()
    long_prefill_token_threshold: int | None = ignored()
    # Choices among upstream's kernels, which differ only in rounding.
    kernel_config: dict | None = ignored()
    moe_backend: str | None = ignored()
    linear_backend: str | None = ignored()
    mamba_backend: str | None = ignored()
    gdn_prefill_backend: str | None = ignored()
    all2all_backend: str | None = ignored()
    mm_encoder_attn_backend: str | None = ignored()
    enable_flashinfer_autotune: bool | None = ignored()
    cudagraph_capture_sizes: list | None = ignored()
    performance_mode: str | None = ignored()
    # Where upstream puts work and keeps data.
    enable_eplb: bool | None = ignored()
    eplb_config: dict | None = ignored()
    enable_dbo: bool | None = ignored()
    enable_ep_weight_filter: bool | None = ignored()
    expert_placement_strategy: str | None = ignored()
    safetensors_load_strategy: str | None = ignored()
    prefix_caching_hash_algo: str | None = ignored()
    disable_hybrid_kv_cache_manager: bool | None = ignored()
    mamba_cache_mode: str | None = ignored()
    mamba_block_size: int | None = ignored()
    mamba_ssm_cache_dtype: str | None = ignored()  # It is always float32.
    mm_encoder_tp_mode: str | None = ignored()
    mm_processor_cache_gb: float | None = ignored()
    mm_processor_cache_type: str | None = ignored()
    mm_shm_cache_max_object_size_mb: int | None = ignored()
    skip_mm_profiling: bool | None = ignored()
    # For video and audio, which a request can't have.
    video_pruning_rate: float | None = ignored()
    media_io_kwargs: dict | None = ignored()  # Its key "image" is refused.
