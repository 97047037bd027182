"""What a model plugin implements, and how the engine builds one."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn

from vllm import checks
from vllm.cache.sizing import format_bytes
from vllm.config import EngineConfig, ModelConfig
from vllm.exceptions import CheckpointError, NotEnoughMemoryError, PluginError
from vllm.layers.base import BuildContext, Layer
from vllm.layers.batch import Batch
from vllm.layers.linear import Linear
from vllm.layers.processor import InputProcessor
from vllm.layers.rope import RopeTables
from vllm.ops.base import OpBinder
from vllm.platform import Platform
from vllm.plugins.kinds import MODELS, WEIGHT_LOADERS
from vllm.weights.loader import WeightLoader
from vllm.weights.named import NamedTensors
from vllm.weights.reloading import Reloader
from vllm.weights.slots import Slots

logger = logging.getLogger(__name__)

M = TypeVar("M", bound="CausalLM")


class CausalLM(nn.Module):
    """A tree of modules named as in the checkpoint. Plain PyTorch modules may be among them."""

    # Regular expressions over the checkpoint's names: rewrites, and then tensors to pass over.
    renames: ClassVar[Mapping[str, str]] = {}
    ignored: Sequence[str] = ()
    # Config options that would change results and aren't built, each with the value that is.
    fixed_options: ClassVar[Mapping[str, Any]] = {}
    # Its attention is bidirectional, so it can only embed or classify.
    is_encoder: ClassVar[bool] = False
    # If not, one request runs at a time, and the model keeps that request's past itself. A step
    # that starts at an earlier position than the last one ended at replaces the tokens from there.
    batches: bool = True
    token_bytes: int = 0  # What such a model needs for each token of that request, once bound.

    lm_head: nn.Module
    # These are set by `load_model`.
    _rope_tables: RopeTables
    reloader: Reloader

    def __init__(self, config: Any) -> None:
        """`config` is the checkpoint's Transformers config."""
        super().__init__()

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The values of config.json, with the user's overrides, as Transformers should read them.

        A family that Transformers lacks gives a `model_type` that it has, and drops `auto_map`.
        """
        return values

    @classmethod
    def overflows_float16(cls, config: Any) -> bool:
        """Whether its activations pass 65,504, so that `dtype="auto"` must pick a wider type."""
        return False

    @classmethod
    def is_bidirectional(cls, config: Any) -> bool:
        """As `is_encoder`, for a family whose config decides."""
        return cls.is_encoder

    @classmethod
    def input_processors(cls, model: ModelConfig) -> Sequence[InputProcessor]:
        """One for each modality that it reads besides text. See `MultiModalLM`."""
        return ()

    def forward(self, batch: Batch) -> Tensor:
        """The final hidden states, [tokens, features]."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def load_weights(self, weights: NamedTensors) -> set[str]:
        """For trainers: replace any of the checkpoint's tensors, in place."""
        return self.reloader.load_weights(weights)

    def logits_processors(self, config: EngineConfig, platform: Platform) -> Sequence[Any]:
        """Each a `LogitsProcessor`, for rules that the family's decoding always follows."""
        return ()

    def replace_head(self, labels: int | None) -> None:
        """Before loading a model that pools: drop its head, and add any that classifies."""
        if labels:
            self.score = nn.Linear(cast(Linear, self.lm_head).in_features, labels, bias=False)
        unused = r"^lm_head\." if labels else r"^(lm_head|score)\."
        self.lm_head, self.ignored = nn.Identity(), (*self.ignored, unused)

    def replace_head_for_tokens(self, labels: int) -> None:
        """As `replace_head`, for a model that classifies each token."""
        self.replace_head(labels)
        self.score = nn.Linear(self.score.in_features, labels)

    def make_slots(self, loader: WeightLoader) -> Slots:
        """What matches the checkpoint's tensors to those that the model declares."""
        return Slots(self.renames, self.ignored, loader.catalog, loader.peek)

    def bind_modules(self, context: BuildContext) -> None:
        """Before its layers are bound: declare the tensors of its plain PyTorch modules."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(context.dtype)
        for name, tensor in self.state_dict().items():
            context.expect(name, tensor)

    def drop_encoders(self) -> None:
        """Before loading a model whose requests have only text."""

    def classify(self, pooled: Tensor) -> Tensor:
        """The labels' logits, from a prompt's pooled hidden state, or from each token's."""
        return self.score(pooled)


def build_model(config: EngineConfig, platform: Platform, ops: OpBinder) -> CausalLM:
    return load_model(construct_model(config, platform.device), config, platform, ops)


def construct_model(config: EngineConfig, device: torch.device) -> CausalLM:
    """Its layers have no tensors yet."""
    model_config = config.model_config
    architecture = MODELS.load(model_config.architecture)
    if not (isinstance(architecture, type) and issubclass(architecture, CausalLM)):
        raise PluginError(
            f"The model {model_config.architecture!r} must be a subclass of vllm.api.CausalLM, "
            f"and is {architecture!r}."
        )
    for option, built in architecture.fixed_options.items():
        value = getattr(model_config.hf_config.get_text_config(), option, None)
        if value is not None and value != built:
            raise CheckpointError(
                f"config.json sets {option} to {value!r:.100}, which {model_config.architecture} "
                f"doesn't implement. It needs {built!r}."
            )
    with torch.device(device):
        model = architecture(model_config.hf_config)
        limits = config.media_config.limit_mm_per_prompt
        if not any(limits[each.modality] for each in model.input_processors(model_config)):
            model.drop_encoders()
        pooling = model_config.pooling
        if pooling and pooling.task == "token_classify":
            model.replace_head_for_tokens(pooling.size)
        elif pooling and not pooling.label_tokens:
            model.replace_head(pooling.size if pooling.task == "classify" else None)
    if not model.batches:
        _refuse_batching_features(config)
    return model.eval().requires_grad_(False)


def _refuse_batching_features(config: EngineConfig) -> None:
    """Those that need the engine's own cache, or each layer to see just a step's tokens."""
    stages, speculation = config.parallel_config.pipeline_parallel_size, config.speculative_config
    connector, cache_dtype = config.connector_config, config.cache_config.kv_cache_dtype
    given = {
        "speculative_config": speculation and speculation.method,
        "enable_lora": config.lora_config is not None,
        "kv_transfer_config or kv_offloading_size": connector and connector.name,
        "kv_cache_dtype": cache_dtype != "auto" and cache_dtype,
        "pipeline_parallel_size": stages > 1 and stages,
    }
    for argument, value in given.items():
        if value:
            checks.refuse(argument, value, "unset, as this model runs one request at a time")


def begin_binding(model: CausalLM, context: BuildContext) -> dict[str, Layer]:
    """Declare the tensors of its plain PyTorch modules. Returns the layers to bind, by path."""
    model.bind_modules(context)
    return {name: each for name, each in model.named_modules() if isinstance(each, Layer)}


def load_model(model: M, config: EngineConfig, platform: Platform, ops: OpBinder) -> M:
    """Bind a model that was just constructed, and fill it from the checkpoint."""
    started, model_config = time.monotonic(), config.model_config
    model.eval().requires_grad_(False)
    loader = WEIGHT_LOADERS.load(model_config.load_format)(model_config)
    slots = model.make_slots(loader)
    context = BuildContext(config, platform, ops, slots)
    layers = begin_binding(model, context)
    for name, layer in layers.items():
        layer.bind(context, name)
    size = format_bytes(context.weight_bytes)
    if not context.fits():
        raise NotEnoughMemoryError(
            f"The weights take {size} in {model_config.quantization or context.dtype}, and the "
            f"device has {format_bytes(context.free_bytes or 0)} free. Free some memory, or use a "
            "smaller model or dtype, or `quantization`."
        )
    model._rope_tables = context.rope_tables
    loader.fill(slots)
    for packed in context.packed_weights:  # So that one which repacks frees the first copy.
        for name in packed.shapes:
            del slots.by_name[name]
    for layer in layers.values():
        layer.prepare()
    refreshes = [layer.refresh for layer in layers.values()]
    model.reloader = Reloader(slots, context.packed_weights, refreshes, _reload_refusal(layers))
    logger.info("Loaded %s of weights in %.1f s.", size, time.monotonic() - started)
    return model


def _reload_refusal(layers: Mapping[str, Layer]) -> str | None:
    """A `prepare` may derive values from any layer's weights, and those would go stale."""
    for name, layer in layers.items():
        for kind in type(layer).__mro__:
            if "prepare" in vars(kind) and "refresh" not in vars(kind):
                return f"{kind.__name__}, at {name}, has a `prepare` and no `refresh`"
    return None
