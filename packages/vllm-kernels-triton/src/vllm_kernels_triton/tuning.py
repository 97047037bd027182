"""What a hardware package tells the kernels about its card. The defaults run on any."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class DecodeTiling:
    keys: int = 32  # In a tile, for heads of 256 bytes.
    warps: int = 4
    stages: int = 3
    programs_per_sm: float = 4  # Sequences are split until there are about this many.
    min_split_keys: int = 128  # In a split of a split sequence.


@dataclass(frozen=True, kw_only=True)
class PrefillTiling:
    queries: int = 64
    keys: int = 32  # For heads of 256 bytes.
    warps: int = 4
    stages: int = 2
    tma: bool = False  # Load through TMA tensor descriptors.


@dataclass(frozen=True, kw_only=True)
class MLATiling:
    rows: int = 16  # Query heads, of one token or several.
    keys: int = 32  # For 16-bit types.
    warps: int = 4
    stages: int = 2
    programs_per_sm: float = 2


class ExpertTiling(NamedTuple):
    pairs: int  # Tokens of one expert.
    rows: int  # Of its weights.
    block_k: int  # For 16-bit types.
    warps: int
    stages: int


# By the most tokens that the mean expert gets, rising: the gate/up and down projections'.
ExpertTable = Mapping[float, tuple[ExpertTiling, ExpertTiling]]
_EXPERTS: ExpertTable = {
    12: (ExpertTiling(16, 64, 128, 4, 3), ExpertTiling(16, 64, 128, 4, 3)),
    64: (ExpertTiling(64, 128, 64, 4, 3), ExpertTiling(64, 128, 64, 4, 3)),
    math.inf: (ExpertTiling(128, 128, 64, 8, 3), ExpertTiling(128, 128, 64, 8, 3)),
}


@dataclass(frozen=True, kw_only=True)
class Tuning:
    sms: int  # Streaming multiprocessors, or AMD's compute units.
    ptx: bool = False  # Kernels may hold NVIDIA's assembly.
    fp8: bool = False  # It converts and multiplies e4m3.
    pdl: bool = False  # Programmatic dependent launch.
    decode: DecodeTiling = DecodeTiling()
    prefill: PrefillTiling = PrefillTiling()
    # By a head's bytes. For other wide ones, the two above are scaled down.
    wide_heads: Mapping[int, tuple[DecodeTiling, PrefillTiling]] = field(default_factory=dict)
    mla: MLATiling = MLATiling()
    mla_few_heads: MLATiling | None = None  # Where they all fit in its rows.
    gemv_elements: int = 8192  # Weights that one program multiplies.
    gemv_thread_elements: int = 128
    quantized_gemv_units: int = 8  # Runs of 16 bytes that one thread multiplies.
    quantized_gemv_warps: int = 16
    shared_bytes: int = 60 * 1024  # That a quantized matmul's stages may take.
    experts: ExpertTable = field(default_factory=lambda: _EXPERTS)
    direct_expert_load: float = 0.25  # Up to this mean, tokens aren't grouped by expert.

    def attention(self, head_bytes: int) -> tuple[DecodeTiling, PrefillTiling]:
        shrink, decode, prefill = max(1, head_bytes // 256), self.decode, self.prefill
        return self.wide_heads.get(head_bytes) or (  # Tiles must fit in shared memory.
            replace(decode, keys=max(16, decode.keys // shrink)),
            replace(
                prefill,
                keys=max(16, prefill.keys // shrink),
                queries=max(16, prefill.queries // shrink),
            ),
        )

    @cached_property
    def launch(self) -> dict[str, bool]:
        """Keywords for every launch."""
        return {"PDL": True, "launch_pdl": True} if self.pdl else {"PDL": False}
