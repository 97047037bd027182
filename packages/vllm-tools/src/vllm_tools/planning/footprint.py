"""One rank's sizes, found by building the model with tensors that hold nothing."""

from collections import Counter
from dataclasses import dataclass, field, replace

from vllm.api import (
    BuildContext,
    CausalLM,
    DeviceCache,
    Embedding,
    EngineConfig,
    Experts,
    Linear,
    LMHead,
    OpBinder,
    Platform,
    Retention,
    Slots,
    begin_binding,
    construct_model,
    keep_first_rank,
)

_STREAMS = 5  # Tensors of the hidden size that are alive beside the widest matmul.
_BYTES_A_LOGIT = 8  # The raw one, its edited copy, and its count for penalties.
_SLACK = 1.25  # For gaps in the allocator's pool.


@dataclass
class Footprint:
    # Bytes of weights, by the probability that a token reads them.
    weights: Counter[float] = field(default_factory=Counter)
    flops: float = 0  # For one token of a prompt, in matmuls.
    step_bytes: int = 0  # A rough figure for the largest step.
    block_bytes: dict[Retention, int] = field(default_factory=dict)
    slot_bytes: int = 0
    cross_bytes: int = 0

    def weights_read(self, tokens: int) -> float:
        return sum(
            size * (1 - (1 - probability) ** tokens) for probability, size in self.weights.items()
        )


def footprint(config: EngineConfig, platform: Platform) -> Footprint:
    """`platform` is on the meta device. A pipeline's stages are taken to be equal."""
    parallel, found = config.parallel_config, Footprint()
    ranks, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    model = _first_ranks_model(config, platform)
    context = BuildContext(config, platform, OpBinder(platform, ()), Slots({}, ()))
    layers = begin_binding(model, context)
    found.weights[1] += sum(each.nbytes for each in model.parameters()) // stages
    tied = [each.tied_to for each in layers.values() if isinstance(each, LMHead)]
    widest = hidden = 0
    for name, layer in layers.items():
        before, probability, inputs, outputs = context.weight_bytes, 1.0, 0, 0
        layer.bind(context, name)
        if isinstance(layer, Experts):
            probability = layer.top_k / layer.count
            inputs, outputs = layer.size, 3 * layer.top_k * layer.inner
        elif isinstance(layer, Embedding):
            probability, hidden = float(layer in tied), max(hidden, layer.size)
        elif isinstance(layer, Linear) and layer.role != "head":
            inputs, outputs = layer.in_features, layer.outputs
        found.weights[probability] += (context.weight_bytes - before) // stages
        found.flops += 2 * inputs * outputs / parallel.world_size
        widest = max(widest, outputs // ranks)

    scheduler, vocabulary = config.scheduler_config, config.model_config.vocab_size
    tokens = config.step_tokens
    activations = tokens * (1.5 * widest + _STREAMS * hidden) * context.dtype.itemsize
    logits = min(tokens, scheduler.max_num_seqs) * vocabulary * _BYTES_A_LOGIT
    found.step_bytes = int(_SLACK * (activations + logits))
    cache = DeviceCache(config, platform, model)
    found.block_bytes = {retention: size // stages for retention, size in cache.block_bytes.items()}
    found.slot_bytes = cache.slot_bytes // stages
    found.cross_bytes = cache.cross_bytes
    return found


def _first_ranks_model(config: EngineConfig, platform: Platform) -> CausalLM:
    """With the layers of every stage."""
    model = construct_model(config, platform.device)
    parallel = replace(config.parallel_config, pipeline_parallel_size=1)
    if parallel.world_size > 1:
        keep_first_rank(model, replace(config, parallel_config=parallel), platform.device)
    return model
