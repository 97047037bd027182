"""Runs a model's norms, MLPs and attention blocks on fused kernels, where they are the usual ones.

No name is trusted. A module is run with each of its matmuls giving wide random values, and is fused
only if all that it computes between them is what the kernels would. All this is tried while a
`Trial` is watching.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm.api import BuildContext, GatedNormOp, NormOp, RMSNorm, Rope, rotate
from vllm_models.fallback.bridge import attention_function, mixing, replaced
from vllm_models.fallback.mixers import AnyAttention
from vllm_models.fallback.parts import (
    ACTIVATION_TRIALS,
    AnyColumnParallel,
    AnyRowParallel,
    Replacements,
    find_activation,
    wide_values,
)
from vllm_models.fallback.probe import Mixer
from vllm_models.fallback.rope import ModuleRope
from vllm_models.fallback.stand_ins import Call, Trial, agree

T = TypeVar("T")

_EXACT = 1e-4
_QKV = "q_proj", "k_proj", "v_proj"
_ATTENTION_INPUTS = {"hidden_states", "position_embeddings", "position_ids", "cache_position"}


class Norm(NamedTuple):
    op: NormOp | GatedNormOp
    plus_one: bool = False  # The checkpoint stores the gains less one.

    def bind(self, context: BuildContext, module: Any) -> None:
        """Its `weight` will hold the whole gains."""
        op = context.ops.bind(replace(self.op, dtype=context.dtype))
        module.forward = partial(_normalize, op, module.weight.data, self.op)


def _normalize(op: Any, gains: Tensor, reference: Any, *args: Tensor, **options: Tensor) -> Tensor:
    x, *_ = inputs = [*args, *options.values()]
    rows = [each.reshape(-1, op.size).contiguous() for each in inputs]
    if any(each.dtype != op.dtype for each in rows):  # As a residual stream in float32 is.
        op = reference
    out = op(*rows, gains) if len(rows) == 2 else op(rows[0], None, gains)[0]
    return out.view(x.shape)


def _tried(test: Callable[..., T], *args: Any) -> T | None:
    """A module that fails on our values is left as it is."""
    with suppress(Exception):
        return test(*args)
    return None


def find_norms(trial: Trial, free: Replacements) -> dict[nn.Module, Norm]:
    calls = [(module, call) for module, call in trial.calls.items() if free.is_free(module)]
    return {module: norm for module, call in calls if (norm := _tried(_as_norm, module, call))}


def _as_norm(module: Any, call: Call) -> Norm | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    given = [*call.args, *call.options.values()]
    if eps is None or list(module.state_dict()) != ["weight"] or list(module.children()):
        return None
    (gains,) = module.parameters()
    if gains.ndim != 1 or not all(isinstance(x, Tensor) for x in given):
        return None
    if len(given) > 2 or any(x.shape[-1:] != gains.shape for x in given):
        return None
    size = len(gains)
    x, gate = wide_values(2, 4, size)
    x = x * torch.tensor([1e-6, 1e-4, 1, 1])[:, None]  # In small rows, the epsilon shows.
    inputs = iter([x[None], gate[None]])
    args, options = tree_map_only(Tensor, lambda _: next(inputs), (call.args, call.options))
    expected = module(*args, **options)[0]
    if len(given) == 1:
        op = NormOp(size, eps, False, torch.float32)
        agreeing = (k for k in (0, 1) if agree(expected, op(x, None, gains + k)[0], _EXACT))
        return next((Norm(op, bool(k)) for k in agreeing), None)
    for group, gate_first in product({size, getattr(module, "group_size", 0) or size}, (0, 1)):
        gated = GatedNormOp(size, group, eps, bool(gate_first), torch.float32)
        if agree(expected, gated(x, gate, gains), _EXACT):
            return Norm(gated)
    return None


class _Matmuls(ExitStack):
    """Has some linear layers give wide random values, and notes what each is given."""

    def __init__(self, linears: Sequence[Any]) -> None:
        super().__init__()
        self.inputs: dict[Any, Tensor] = {}
        self.results: dict[nn.Module, Tensor] = {}
        self.count = 0
        for linear in linears:
            self.enter_context(replaced(linear, partial(self._answer, linear)))

    def _answer(self, linear: Any, x: Tensor) -> Tensor:
        self.count += 1
        values = wide_values(*x.shape[:-1], linear.out_features, seed=self.count)
        self.inputs[linear], self.results[linear] = x.clone(), values
        return values.clone()


Change = Callable[[], None]  # To be made once the trial is over.


def fuse_mlps(trial: Trial, free: Replacements) -> Iterator[Change]:
    for module, call in list(trial.calls.items()):
        linears = {name: x for name, x in module.named_children() if type(x) is nn.Linear}
        one_tensor = len(call.args) == 1 and not call.options and isinstance(call.args[0], Tensor)
        likely = one_tensor and len(linears) in (2, 3) and _holds_only(module, linears, free)
        if likely and (change := _tried(_fuse_mlp, module, call.args[0], linears)):
            yield change


def _holds_only(
    module: nn.Module, children: dict[str, Any], free: Replacements, besides: Sequence[str] = ()
) -> bool:
    """Whether those children have all of its stored tensors, and are only ever called."""
    owners = {path.partition(".")[0] for path in module.state_dict()}
    return owners <= {*children, *besides} and all(map(free.is_free, children.values()))


def _fuse_mlp(module: Any, like: Tensor, linears: dict[str, Any]) -> Change | None:
    tokens = -(-ACTIVATION_TRIALS // max(each.out_features for each in linears.values()))
    x = wide_values(*[1] * (like.ndim - 2), tokens, like.shape[-1])
    with _Matmuls(list(linears.values())) as matmuls:
        result = module(x.clone())
    if matmuls.count != len(linears) or len(matmuls.inputs) != len(linears):
        return None
    names = {linear: name for name, linear in linears.items()}
    *firsts, down = matmuls.inputs
    if not isinstance(result, Tensor) or not result.equal(matmuls.results[down]):
        return None
    if not all(matmuls.inputs[each].equal(x) for each in firsts):
        return None
    gated = sum(each.out_features for each in firsts) != down.in_features
    if len({(each.bias is None, each.out_features) for each in firsts}) > 1:
        return None
    for order in permutations(firsts):
        values = torch.cat([matmuls.results[each] for each in order], dim=-1)
        if values.shape[-1] != down.in_features * (1 + gated):
            return None
        if activation := find_activation(values, matmuls.inputs[down], gated):
            sources = {names[each]: each for each in order}
            return partial(_install_mlp, module, sources, names[down], activation, gated)
    return None


def _install_mlp(
    module: Any, sources: dict[str, Any], down_name: str, activation: str, gated: bool
) -> None:
    (name, first), *others = sources.items()
    outputs = {name: each.out_features for name, each in sources.items()}
    for each in sources:
        delattr(module, each)
    up_name, down = "gate_up_proj" if others else name, getattr(module, down_name)
    up = AnyColumnParallel(
        first.in_features,
        outputs if others else first.out_features,
        first.bias is not None,
        activation=activation,
        gated=gated,
    )
    down = AnyRowParallel(down.in_features, down.out_features, down.bias is not None)
    setattr(module, up_name, up)
    setattr(module, down_name, down)
    module.forward = lambda x: down(up(x))


def fuse_attention(
    trial: Trial, free: Replacements, mixers: Sequence[Mixer], norms: dict[nn.Module, Norm]
) -> Iterator[Change]:
    owners = [owner for _, owner in mixers]
    for layer, module in mixers:
        if not isinstance(layer, AnyAttention) or layer.shared_cache or owners.count(module) > 1:
            continue
        children = dict(module.named_children())
        linears = {name: children.get(name) for name in (*_QKV, "o_proj")}
        pair = {
            name: children[name] for name in ("q_norm", "k_norm") if children.get(name) in norms
        }
        if any(type(each) is not nn.Linear for each in linears.values()) or len(pair) == 1:
            continue
        if not _holds_only(module, linears | pair, free, besides=["sinks"] * layer.sinks):
            continue
        if change := _tried(
            _fuse_attention, trial, module, layer, [norms[x] for x in pair.values()]
        ):
            yield change


def _fuse_attention(
    trial: Trial, module: Any, layer: AnyAttention, norms: Sequence[Norm]
) -> Change | None:
    call, linears = trial.calls[module], [getattr(module, name) for name in _QKV]
    others = {k: x for k, x in call.options.items() if k not in _ATTENTION_INPUTS}
    if not all(x is None or isinstance(x, int | float | str) for x in others.values()):
        return None  # It may leave something in one of those for a later layer.
    if not (isinstance(call.result, tuple) and len(call.result) == 2 and call.result[1] is None):
        return None
    if not all(isinstance(x, Tensor | tuple | None) for x in call.args):
        return None
    specs = {(type(op), op.size, op.eps) for op, _ in norms}
    if specs and specs != {(NormOp, layer.head_dim, norms[0].op.eps)}:
        return None
    x, heads = _hidden_states(*call.args, **call.options), list[Tensor]()

    def attend(name: str, _: Any, *inputs: Tensor, **__: Any) -> Tensor:
        heads.extend(each[0].transpose(0, 1).clone() for each in inputs[:3])
        heads.append(wide_values(*heads[0].shape)[None])
        return heads[-1].clone()

    widths = [each.out_features for each in linears]
    if widths != [count * layer.head_dim for count, _ in layer.input_parts()]:
        return None
    with _Matmuls([*linears, module.o_proj]) as matmuls, mixing(attend):
        result = module(*call.args, **call.options)[0]
    if matmuls.count != 4 or not all(matmuls.inputs[each].equal(x) for each in linears):
        return None
    query, key, value = (matmuls.results[x][0].unflatten(1, (-1, layer.head_dim)) for x in linears)
    unchanged = (
        (value, heads[2]),
        (heads[3].flatten(2), matmuls.inputs[module.o_proj]),
        (matmuls.results[module.o_proj], result),
    )
    if not all(before.equal(after) for before, after in unchanged):
        return None
    if norms:
        query, key = module.q_norm(query), module.k_norm(key)
    for rope, turn in _rotations(trial, call, layer.head_dim):
        if agree(heads[0], turn(query), _EXACT) and agree(heads[1], turn(key), _EXACT):
            return partial(_install_attention, module, layer, rope, norms)
    return None


def _hidden_states(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states


def _rotations(
    trial: Trial, call: Call, head_dim: int
) -> Iterator[tuple[Rope | None, Callable[..., Tensor]]]:
    """No RoPE, and each kind that might use the cosines and sines that `call` was given."""
    yield None, lambda x: x
    given = {id(x) for x in tree_leaves([call.args, call.options])}
    for source, made in trial.rotations:
        angles = made.result
        if not (isinstance(angles, tuple) and len(angles) == 2 and id(angles[0]) in given):
            continue
        for rope in ModuleRope.candidates(source, made):
            cos, sin = (each[0, :, None, rope.columns] for each in angles)
            if rope.dim <= head_dim:
                yield rope, partial(rotate, cos=cos, sin=sin, interleaved=rope.interleaved)


def _install_attention(
    module: Any, layer: AnyAttention, rope: Rope | None, norms: Sequence[Norm]
) -> None:
    linears, out = {name: getattr(module, name) for name in _QKV}, module.o_proj
    unbiased = [name for name, each in linears.items() if each.bias is None]
    for name in linears:
        delattr(module, name)
    if norms:
        module.q_norm, module.k_norm = layer.qk_norms = tuple(  # type: ignore[assignment]
            RMSNorm(op.size, op.eps, plus_one=plus_one) for op, plus_one in norms
        )
    layer.rope = rope
    module.qkv_proj = AnyColumnParallel(
        linears["q_proj"].in_features,
        {name: each.out_features for name, each in linears.items()},
        len(unbiased) < len(linears),
        heads=layer,
        unbiased=unbiased,
    )
    bias = out.bias is not None
    module.o_proj = AnyRowParallel(out.in_features, out.out_features, bias, heads=layer)
    module.forward = partial(_attend, module)


def _attend(module: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
    x = _hidden_states(*args, **options)
    qkv = module.qkv_proj(x[0].to(module.qkv_proj.dtype or x.dtype))
    return module.o_proj(attention_function(module, qkv)[0])[None].to(x.dtype), None
