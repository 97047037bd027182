"""The extension built from csrc/. Tensors are DLPack capsules, and csrc/ops.h lists arguments."""

import enum
from collections.abc import Callable, Sequence

class Activation(enum.Enum):
    none = 0
    silu = 1
    relu = 2
    gelu = 3
    gelu_tanh = 4
    quick_gelu = 5
    relu2 = 6
    clamped_swiglu = 7

class Call: ...

class Machine:
    def __init__(self, instruction_set: str, threads: int, cpus: Sequence[int], /) -> None: ...
    def run(self, call: Call, /) -> None: ...
    def stop(self) -> None: ...
    def packed_shape(self, weight: object, gated: bool, /) -> list[int]: ...

def instruction_sets() -> list[str]: ...
def trim_heap() -> None: ...
def chain(calls: Sequence[Call], /) -> Call: ...

pack: Callable[..., Call]
split_planes: Callable[..., Call]
unpack_rows: Callable[..., Call]
linear: Callable[..., Call]
route: Callable[..., Call]
run_experts: Callable[..., Call]
add_lora: Callable[..., Call]
scale: Callable[..., Call]
fill_pending: Callable[..., Call]
gather: Callable[..., Call]
activate: Callable[..., Call]
norm: Callable[..., Call]
sigmoid_gate: Callable[..., Call]
multiply: Callable[..., Call]
split_gates: Callable[..., Call]
gated_norm: Callable[..., Call]
convolve: Callable[..., Call]
delta_rule: Callable[..., Call]
delta_scan: Callable[..., Call]
ssd: Callable[..., Call]
attend: Callable[..., Call]
penalize: Callable[..., Call]
mask: Callable[..., Call]
cutoff: Callable[..., Call]
sample: Callable[..., Call]
score: Callable[..., Call]
likeliest: Callable[..., Call]
