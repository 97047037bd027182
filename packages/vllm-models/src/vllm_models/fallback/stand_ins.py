"""Running a model that has no weights, on cheap values of the right shapes."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

_MAX_DENSE = 1 << 16  # Elements of a stand-in that has memory for each.
_PERIOD = 8191


def stand_in(meta: Tensor, device: torch.device | None = None) -> Tensor:
    """Values in its shape. A large matrix's rows overlap in memory, to take next to none."""
    values = (torch.arange(sum(meta.shape) + 1.0, device=device) ** 2).sin()
    values = 1 + values / 2 if meta.ndim < 2 else values / meta.shape[-1] ** 0.5
    values = values.to(meta.dtype).as_strided(meta.shape, [1] * meta.ndim)
    return values.contiguous() if meta.numel() <= _MAX_DENSE else values


@cache
def _noise() -> Tensor:
    return torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu")


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Normal values that are quick to make, as they repeat after a while."""
    count, first = math.prod(shape), seed * 7919 % _PERIOD
    return _noise().repeat((first + count) // _PERIOD + 1)[first : first + count].view(shape)


def fold(x: Tensor, width: int) -> Tensor:
    """`width` features for each token, to which all of its own contribute."""
    size, turns = x.shape[-1], -(-x.shape[-1] // width)
    scale = (turns * (1 + x.square().mean(-1, keepdim=True))).rsqrt()  # Or errors grow with depth.
    if size < width:
        x = x.tile(-(-width // size))[..., :width]
    else:
        x = (
            F.pad(x * noise(size).to(x).sign(), (0, -size % width))
            .unflatten(-1, (turns, width))
            .sum(-2)
        )
    return torch.addcmul(noise(width, seed=width).to(x), x, scale).sin_()


def agree(expected: Tensor, found: Tensor, tolerance: float = 1e-3) -> bool:
    """Each row, to within a share of its greatest value."""
    if expected.shape != found.shape:
        return False
    return bool(((expected - found).abs().amax(-1) <= tolerance * expected.abs().amax(-1)).all())


def is_linear(module: Any) -> bool:
    """A subclass counts if a small copy of it computes the same, and keeps the type."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear) or module._modules or module._buffers:
        return False
    small, (x, weight, bias) = copy.copy(module), (99 * noise(3, 4, 4)).bfloat16().round()
    small._parameters = {
        "weight": weight,
        "bias": None if module._parameters.get("bias") is None else bias[0],
    }
    if small._parameters.keys() != module._parameters.keys():
        return False
    with suppress(Exception):  # It may take other arguments.
        found = type(small).forward(small, x)
        return found.dtype == x.dtype and agree(F.linear(x, weight, small.bias), found, 0.02)
    return False


def is_mixture(module: Any) -> bool:
    """By the marks of Transformers' `use_experts_implementation`."""
    return hasattr(module, "has_gate") and hasattr(module, "_apply_gate")


def linear_sizes(module: Any) -> tuple[int, int]:
    """Its inputs and outputs."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return module.in_features, module.out_features


class _CheapMatmuls(TorchFunctionMode):
    """A matmul would first give a large stand-in all of its memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("linear", "matmul", "__matmul__", "bmm", "mm") and len(args) > 1:
            x, weight = args[0], args[1].mT if name == "linear" else args[1]
            if x.ndim > 1 and weight.numel() > _MAX_DENSE and weight.stride()[-2:] == (1, 1):
                batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
                return fold(x.expand(*batch, -1, -1), weight.shape[-1])
        return func(*args, **kwargs or {})


@contextmanager
def with_tensors(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Give the parameters stand-ins, and put them and the buffers on `device`.

    Whatever a module notes meanwhile is forgotten.
    """

    def on_device(x: Tensor) -> Tensor:
        return stand_in(x, device) if x.is_meta else x.to(device)

    with ExitStack() as stack:
        stack.enter_context(_CheapMatmuls())
        for module in model.modules():
            stack.callback(setattr, module, "__dict__", vars(module))
            module.__dict__ = dict(vars(module))
            for kind in "_parameters", "_buffers":
                vars(module)[kind] = tree_map_only(Tensor, on_device, dict(vars(module)[kind]))
        yield


class Call(NamedTuple):
    args: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


class _Watched(dict[str, Any]):
    def __init__(self, tensors: dict[str, Any], on_read: Callable[[], None]) -> None:
        super().__init__(tensors)
        self._on_read = on_read

    def __getitem__(self, name: str) -> Any:
        self._on_read()
        return super().__getitem__(name)


class Trial:
    """Notes how a model uses its modules, while it runs on stand-ins."""

    def __init__(self, model: Any) -> None:
        self.model, self.modules = model, list(model.modules())
        self.running: list[nn.Module] = []  # The innermost is last.
        self.calls: dict[nn.Module, Call] = {}  # Each one's latest, in the order of their first.
        self.rotations: list[tuple[nn.Module, Call]] = []  # All calls of rotary modules.
        self.read: set[nn.Module] = set()  # Those whose tensors are used other than by calling it.

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(with_tensors(self.model, torch.device("cpu")))
            for module in self.modules:
                if forward := self._cheap_forward(module):
                    module.forward = partial(forward, module)
                stack.enter_context(module.register_forward_pre_hook(self._enter))
                leave = partial(module.register_forward_hook, with_kwargs=True, always_call=True)
                stack.enter_context(leave(self._leave))
                module._parameters = _Watched(module._parameters, partial(self._use, module))
            yield

    def _cheap_forward(self, module: nn.Module) -> Callable[..., Tensor] | None:
        return self._multiply if is_linear(module) else self._mix if is_mixture(module) else None

    def _multiply(self, module: nn.Module, x: Tensor) -> Tensor:
        self._use(module)
        inputs, outputs = linear_sizes(module)
        if x.shape[-1] != inputs:
            raise ValueError(f"it gives {x.shape[-1]} features to a layer that takes {inputs}")
        return fold(x, outputs)

    def _mix(self, module: nn.Module, x: Tensor, *_: Any, **__: Any) -> Tensor:
        self._use(module)
        return fold(x, x.shape[-1])

    def _enter(self, module: nn.Module, args: Any) -> None:
        self.running.append(module)

    def _leave(self, module: nn.Module, args: Any, options: Any, result: Any) -> None:
        self.running.pop()
        self.calls[module] = call = Call(args, options, result)
        if hasattr(module, "rope_type"):
            self.rotations.append((module, call))

    def _use(self, module: nn.Module) -> None:
        if self.running[-1:] != [module]:
            self.read.add(module)
