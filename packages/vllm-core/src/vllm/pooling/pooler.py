"""From a prompt's hidden states to its embedding, or to a classifier's logits."""

from collections.abc import Callable
from functools import partial
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm import checks
from vllm.config import EngineConfig, ModelConfig
from vllm.exceptions import CheckpointError, NumericalError
from vllm.layers.batch import Batch
from vllm.layers.model import CausalLM
from vllm.ops.staging import Staging
from vllm.platform import Platform
from vllm.runner.feature import RunnerFeature, Step
from vllm.runner.runner import Runner
from vllm.scheduler.plan import Admission, Spans, StepResult
from vllm.weights.files import AutoLoader
from vllm.weights.slots import Slots

_DENSE_ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"


class Pooler(RunnerFeature):
    """Takes the sampler's place. A request ends with the step that reaches its last token."""

    def __init__(self, config: EngineConfig, platform: Platform, model: CausalLM) -> None:
        pooling = config.model_config.pooling
        assert pooling is not None
        self._platform, self._methods = platform, pooling.methods
        self._classify = None if pooling.task == "embed" else model.classify
        self._label_tokens = torch.tensor(pooling.label_tokens, device=platform.device)
        self._baseline_token = pooling.baseline_token
        self._dtype = config.model_config.dtype
        self._layers = [
            _load_dense(config.model_config, folder, platform) if kind == "Dense" else F.normalize
            for kind, folder in pooling.layers
        ]
        self._pair_starts = np.zeros(config.scheduler_config.max_num_seqs, np.int32)  # By row.
        self._pool_starts = np.zeros_like(self._pair_starts)

    def staging_words(self, max_tokens: int) -> int:
        return max_tokens

    def attach(self, runner: Runner) -> None:
        self._logits = runner.logits

    def admit(self, admission: Admission) -> None:
        self._pair_starts[admission.row] = admission.sampling.pair_start or len(admission.tokens)
        self._pool_starts[admission.row] = admission.sampling.pool_start

    def begin(self, step: Step) -> None:
        step.samples = False

    def stage(self, step: Step, batch: Batch, staging: Staging) -> None:
        rows, starts, counts, ends = step.spans
        seconds = (ends - counts - starts + self._pair_starts[rows]).repeat(counts)
        batch.token_types = staging.ints(np.arange(ends[-1]) >= seconds, len(batch.positions))

    def after_model(self, step: Step, hidden: Tensor) -> None:
        plan, spans = step.plan, step.spans
        if not any(plan.samples):
            return
        hidden = hidden[: spans.ends[-1]]
        x = torch.cat([self._reduce(method, spans, hidden) for method in self._methods], dim=1)
        if len(self._label_tokens):
            x = self._label_logits(self._logits(x.to(self._dtype), spans.rows))
        elif self._classify:
            x = self._classify(x.to(self._dtype)).float()
        for layer in self._layers:
            x = layer(x)
        wait = self._platform.download(x)

        def add_pooled(result: StepResult) -> None:
            each = np.split(wait(), spans.ends[:-1]) if self._methods == ("all",) else wait()
            ended = list(compress(each, plan.samples))
            pooled: list[bytes | None] = [values.tobytes() for values in ended]
            if not np.isfinite(wait()).all():
                for index, values in enumerate(ended):
                    if not np.isfinite(values).all():
                        pooled[index], result.errors[index] = None, NumericalError()
            result.tokens, result.pooled = [0] * len(pooled), pooled

        step.on_result.append(add_pooled)

    def _label_logits(self, logits: Tensor) -> Tensor:
        labels = logits.index_select(1, self._label_tokens).float()
        baseline = self._baseline_token
        return labels if baseline is None else labels - logits[:, baseline, None]

    def _reduce(self, method: str, spans: Spans, hidden: Tensor) -> Tensor:
        """float32 [requests, features]. All but `lasttoken` need whole prompts."""
        upload, skipped = self._platform.upload, self._pool_starts[spans.rows]
        counts = spans.counts - skipped
        firsts = spans.ends - counts
        if method == "all":
            return hidden.to(torch.float32, copy=True)
        if method in ("cls", "lasttoken"):
            chosen = firsts if method == "cls" else spans.ends - 1
            return hidden.index_select(0, upload(chosen)).float()
        offsets, lengths = counts.cumsum(dtype=np.int32) - counts, counts.repeat(counts)
        tokens = np.arange(len(lengths), dtype=np.int32) + (firsts - offsets).repeat(counts)
        bags = partial(F.embedding_bag, upload(tokens), hidden.float(), upload(offsets))
        if method == "max":
            return bags(mode="max")
        if method == "weightedmean":
            positions = tokens + 1 - (firsts - skipped).repeat(counts)
            weights = positions / np.add.reduceat(positions, offsets, dtype=np.int64).repeat(counts)
        else:
            weights = lengths ** (-1.0 if method == "mean" else -0.5)
        return bags(mode="sum", per_sample_weights=upload(weights.astype(np.float32)))


def _load_dense(model: ModelConfig, folder: str, platform: Platform) -> Callable[[Tensor], Tensor]:
    """One of sentence-transformers' Dense modules."""
    values = model.files.read_json(f"{folder}/config.json") or {}
    if values.get("use_residual"):
        raise CheckpointError(f"{folder}/config.json sets use_residual, which isn't implemented.")
    inputs, outputs = values["in_features"], values["out_features"]
    name = str(values.get("activation_function", "Tanh")).rpartition(".")[2]
    activation = getattr(nn, checks.choice("activation_function", name, _DENSE_ACTIVATIONS))
    linear = nn.Linear(inputs, outputs, values.get("bias", True), platform.device, torch.float32)
    if model.load_format != "dummy":
        slots = Slots({}, ())
        for kind, tensor in linear.state_dict().items():
            slots.add(f"linear.{kind}", tensor)
        AutoLoader(model, folder).fill(slots)
    return nn.Sequential(linear, activation())
