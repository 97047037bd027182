"""Tensor parallelism: shards the layers that declare it, once a dry run has checked them."""

import re
from collections import Counter
from types import SimpleNamespace

import torch

from vllm.config import EngineConfig
from vllm.layers.attention import Attention
from vllm.layers.base import Layer
from vllm.layers.embedding import Embedding, LMHead
from vllm.layers.experts import Experts
from vllm.layers.linear import Linear
from vllm.layers.model import CausalLM, construct_model
from vllm.layers.parallel import RowParallelLinear
from vllm.parallel import dry_run
from vllm.sharding.group import Group
from vllm.sharding.split import Sharding

_CPU = torch.device("cpu")


class TensorPlan:
    """Which of a model's layers are sharded, by name. Every rank works out the same plan."""

    def __init__(self, model: CausalLM, config: EngineConfig) -> None:
        """`model` is a spare copy on the CPU, which can't be used afterward."""
        self._config, self._model = config, model
        self._calls = dry_run.record(self._model)
        self.layers = {
            name: layer for name, layer in self._model.named_modules() if isinstance(layer, Layer)
        }
        # What no step calls, such as an image encoder, can't be checked and stays whole.
        self.called = {call.name for call in self._calls}
        declared = {name: layer for name, layer in self.layers.items() if layer.parallel}
        tables = {name for name, layer in declared.items() if isinstance(layer, Embedding | LMHead)}
        checked = self.called - tables
        # Their collectives are in `forward`, where no dry run looks. They may share one weight.
        if all(type(declared[x]).forward in (Embedding.forward, LMHead.forward) for x in tables):
            checked |= tables
        self.sharded = {name: layer for name, layer in declared.items() if name in checked}

    def refusal(self, ranks: int) -> str | None:
        """Why the model can't be sharded among that many, if it can't."""
        layers = self.sharded.values()
        for layer in layers:
            if isinstance(layer, Attention) and not layer.divides(ranks):
                return f"{layer.num_heads} attention heads and {layer.num_kv_heads} KV heads"
        whole_experts = self._config.parallel_config.enable_expert_parallel
        for layer in layers:
            if isinstance(layer, Experts) and ranks > layer.count:
                if whole_experts or ranks > layer.inner:
                    return f"{layer.count} experts"
            elif isinstance(layer, RowParallelLinear):  # No two ranks may add the same input.
                if ranks > layer.in_features:
                    return f"a layer of {layer.in_features} features"
                if ranks > (heads := min((part.units for part in layer.parts), default=ranks)):
                    return f"a layer of {heads} heads"
        return None

    def check(self) -> list[str]:
        """Keep whole the layers whose declarations are wrong. Returns what went wrong."""
        reasons = []
        size = self._config.parallel_config.tensor_parallel_size
        while failure := self._dry_run(0, size) or self._dry_run(size - 1, size):
            suspects, reason = failure
            reasons.append(reason)
            patterns = set(map(pattern, suspects))
            self.sharded = {x: y for x, y in self.sharded.items() if pattern(x) not in patterns}
        return reasons

    def apply(self, model: CausalLM, group: Group) -> dict[str, Sharding]:
        """Before the model is bound."""
        layers = {name: layer for name, layer in model.named_modules() if name in self.sharded}
        # Experts come last, as another layer may leave its all-reduce to them.
        order = sorted(layers, key=lambda name: isinstance(layers[name], Experts))
        return {name: layers[name].shard(group, self._config) for name in order}

    def parameters(self) -> Counter[str]:
        """How many each matrix and each plain PyTorch module has, in the whole model."""
        counts: Counter[str] = Counter()
        for name, parameter in self._model.named_parameters():
            counts[name.rpartition(".")[0] or name] += parameter.numel()
        for name, layer in self.layers.items():
            if isinstance(layer, Embedding):
                counts[name] = layer.count * layer.size
            elif isinstance(layer, Experts):
                counts[name] = 3 * layer.count * layer.size * layer.inner
            elif isinstance(layer, Linear) and not getattr(layer, "tied_to", None):
                counts[name] = layer.in_features * layer.outputs
        return counts

    def left_whole(self) -> Counter[str]:
        """Likewise, for what every rank keeps all of. Attention is listed for its cache's sake."""
        model = construct_model(self._config, _CPU)
        self.apply(model, stand_in_group(0, self._config.parallel_config.tensor_parallel_size))
        counts, whole = self.parameters(), Counter[str]()
        for name, module in model.named_modules():
            if name in self.sharded or (isinstance(module, Linear) and module.rows):
                continue
            if name in counts or (isinstance(module, Attention) and name in self.called):
                whole[name] = counts[name]
        return whole

    def _dry_run(self, rank: int, size: int) -> tuple[list[str], str] | None:
        """If it goes wrong: the layers to suspect, and why."""
        model = construct_model(self._config, _CPU)
        shardings = self.apply(model, stand_in_group(rank, size))
        # The others take and give whole tensors, so nothing around them can be wrong.
        exposed = {
            name: sharding
            for name, sharding in shardings.items()
            if sharding != Sharding() and not isinstance(self.layers[name], Experts)
        }
        if not exposed or not (mismatch := dry_run.replay(model, shardings, self._calls)):
            return None
        *before, failed = (call.name for call in self._calls[: mismatch.call_index + 1])
        if failed in exposed and exposed[failed].inputs:
            return [failed], mismatch.reason
        makers = [name for name in before if name in exposed and exposed[name].output]
        return makers[-1:] or list(exposed), mismatch.reason


def shard_model(model: CausalLM, group: Group, config: EngineConfig) -> None:
    """Cut an unbound model down to this rank's part of each layer."""
    plan = TensorPlan(construct_model(config, _CPU), config)
    plan.check()
    plan.apply(model, group)


def stand_in_group(rank: int, size: int) -> Group:
    """Layers can be sharded for it and loaded, but not run."""
    return Group(SimpleNamespace(rank=lambda: rank, size=lambda: size, name=str))


def pattern(name: str) -> str:
    """One name for a layer and its like in every other block."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
