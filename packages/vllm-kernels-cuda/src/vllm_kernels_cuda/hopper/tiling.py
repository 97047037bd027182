"""The tilings of `matmul.cu`, and a model of their cost."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from triton import cdiv

from vllm_kernels_cuda.hopper.kernel import SHARED_BYTES

TOKEN_STEP = 16
# Past these the arithmetic outweighs the reading, and cuBLAS is as fast.
SIZES = range(TOKEN_STEP, 257, TOKEN_STEP)
_MORE_SIZES = 320, 384, 512, 768, 1024  # For weights that cuBLAS can't take as they are.
MAX_SPLITS = 8
_MAX_STAGES = 24
_TILE_BYTES = SHARED_BYTES - 1024


class Packing(NamedTuple):
    """How weights are held: in the model's type, in FP8 as the tokens then are, or as integers."""

    bits: int = 16
    group: int = 0  # Of inputs that share a scale.
    offsets: bool = False

    @property
    def by_block(self) -> bool:
        """FP8 with a scale for each block of weights, and for each group of a token's inputs."""
        return self.bits == 8 and self.group > 0

    @property
    def block_k(self) -> int:
        """The inputs in one step along K."""
        return 64 if self.bits == 16 else 128

    @property
    def row_bytes(self) -> int:
        """Of a weight's row in one step."""
        return self.block_k * self.bits // 8

    @property
    def token_bytes(self) -> int:
        return self.block_k * (1 if self.bits == 8 else 2)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Each number of tokens is served as the next of these is."""
        one_token = (1,) if self.bits < 16 else ()
        return *one_token, *SIZES, *(_MORE_SIZES if self.group else ())


class Shape(NamedTuple):
    inputs: int
    rows: int  # Of the weight. If gated, the output has half as many columns.
    gated: bool
    packing: Packing = Packing()

    @property
    def steps(self) -> int:
        return cdiv(self.inputs, self.packing.block_k)

    @property
    def weight_bytes(self) -> int:
        return self.inputs * self.rows * self.packing.bits // 8


class Tiling(NamedTuple):
    """One block's part."""

    rows: int
    tokens: int
    splits: int  # Split-K.
    cluster: int  # Blocks that share their loads of the input.
    stages: int

    def grid(self, shape: Shape, tokens: int) -> tuple[int, int, int]:
        clusters = cdiv(shape.rows, self.rows * self.cluster)
        return self.cluster, self.splits, clusters * cdiv(tokens, self.tokens)

    def threads(self, packing: Packing) -> int:
        """With 384, the loader has a warpgroup of its own, whose registers the others take."""
        most = 80 if packing.by_block else 160 if packing.bits == 4 else 256
        crowded = self.rows == 128 and self.tokens > most
        return 384 if crowded else {64: 160, 128: 288, 256: 384}[self.rows]

    def stage_bytes(self, packing: Packing) -> int:
        token_bytes = packing.token_bytes + 4 * packing.by_block  # With its scale.
        return self.rows * packing.row_bytes + self.tokens * token_bytes

    def sums_bytes(self) -> int:
        return (self.tokens + MAX_SPLITS) * (self.rows + 4) * 4

    def shared_bytes(self, packing: Packing) -> int:
        return max(self.stages * self.stage_bytes(packing), self.sums_bytes()) + 1024


def candidates(shape: Shape, tokens: int, sms: int) -> Iterator[Tiling]:
    """Every tiling that is worth trying. A split one has an SM for each of its blocks."""
    steps, packing = shape.steps, shape.packing
    widths = {cdiv(tokens, parts * TOKEN_STEP) * TOKEN_STEP for parts in (1, 2, 3, 4, 6, 8)}
    choices = (64, 128, 256), sorted(widths), range(1, min(steps, MAX_SPLITS) + 1), (1, 2, 4)
    for rows, width, splits, cluster in product(*choices):
        if rows == 256 and width > (160 if packing.by_block else 128 if packing.group else 192):
            continue  # For registers.
        if width > 256:
            continue
        tiling = Tiling(rows, width, splits, cluster, stages=0)
        blocks = cluster * splits * tiling.grid(shape, tokens)[2]
        if splits > 1 and blocks > sms:
            continue
        stage_bytes = tiling.stage_bytes(packing)
        most = min(_MAX_STAGES, max(2, cdiv(steps, splits)))
        # In half of the shared memory, a block can start before the one before it has left.
        rooms = _TILE_BYTES - 1024 * (packing.bits == 8), 110 * 1024  # FP8 has the tokens' scales.
        for stages in {min(most, room // stage_bytes) for room in rooms}:
            if stages >= min(most, 3):
                yield tiling._replace(stages=stages)


def cost(shape: Shape, tokens: int, sms: int, tiling: Tiling) -> float:
    """Roughly, in microseconds. Fitted to an H100, where its pick is about 4% off the best."""
    rows, width, splits, cluster, stages = tiling
    blocks = cluster * splits * tiling.grid(shape, tokens)[2]
    waves = cdiv(blocks, sms * 10 // 11 if cluster > 2 else sms)  # Large clusters leave gaps.
    steps, packing = cdiv(shape.steps, splits), shape.packing
    loaded = rows * packing.row_bytes + width * packing.token_bytes / cluster
    # Unpacking takes as long as this many tokens do, and longer in one warpgroup.
    columns: float = width + (packing.bits == 4) * (128 if rows == 64 else 96)
    columns *= 1 + packing.by_block * (0.7 if rows == 64 else 0.15)  # For scaling each step.
    limits = (
        shape.weight_bytes / 3.1e6,  # Memory.
        blocks * steps * loaded / 6.3e6,  # The L2 cache.
        waves * steps * tiling.stage_bytes(packing) / 144e3,  # One SM's loads.
        waves * steps * rows * columns * packing.token_bytes / 10e6,  # Its arithmetic.
        waves * steps / stages * 1.3,  # Latency.
    )
    ending = rows * width * waves * 1.7e-4 + (splits > 1) * (1.2 + rows * width * 1.2e-4)
    return sum(limit**4 for limit in limits) ** 0.25 + ending


def estimate(shape: Shape, tokens: int, sms: int, options: list[Tiling]) -> Tiling | None:
    """For a shape that was never timed. None where another kernel won on shapes of like size."""
    megabytes = shape.weight_bytes / 1e6
    most = 48 if not 10 < megabytes < 280 else 128 if megabytes < 40 else 224
    fills_gemm = shape.packing.by_block and tokens > 256 and tokens * shape.rows > sms * 24_000
    if tokens == 1 or fills_gemm or (tokens > most and shape.packing.bits == 16):
        return None
    return min(options, key=partial(cost, shape, tokens, sms))
