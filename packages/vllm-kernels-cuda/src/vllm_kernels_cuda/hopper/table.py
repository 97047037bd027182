"""Which tiling each matmul gets: a measured one where there is one, or else an estimate."""

import json
import logging
import re
from pathlib import Path

from vllm_kernels_cuda.hopper.tiling import Shape, Tiling, candidates, estimate
from vllm_kernels_cuda.nvrtc import cache_root

logger = logging.getLogger(__name__)

Tilings = dict[int, Tiling | None]  # For each of a packing's sizes. None leaves it to others.


class TilingTable:
    """The figures shipped for a card, overridden by those that `vllm bench tune` saved."""

    def __init__(self, card: str, sms: int) -> None:
        name = re.sub(r"\W+", "-", card.lower()) + ".json"
        self.path = cache_root() / "tuned" / name
        self._cores = sms
        self._saved = _read(self.path)
        self._rows = _read(Path(__file__).parent / "tuned" / name) | self._saved

    def tilings(self, shape: Shape) -> Tilings:
        # With adapters a gated matmul runs without its activation, and is tiled alike.
        alike = self._rows.get(_key(shape._replace(gated=True)), {})
        row = self._rows.setdefault(_key(shape), dict(alike))
        for size in shape.packing.sizes:
            options = list(candidates(shape, size, self._cores))
            # Only these are known to be safe, and a file may come from another version.
            if size not in row or row[size] not in [None, *options]:
                row[size] = estimate(shape, size, self._cores, options)
        return row

    def save(self, shape: Shape, tilings: Tilings) -> None:
        self._saved[_key(shape)] = tilings
        lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in self._saved.items())
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _key(shape: Shape) -> str:
    """Users' saved tables hold these, and each `Tiling` as a list, so neither may change."""
    packing = shape.packing
    gated = " gated" if shape.gated else ""
    bits = f", {packing.bits} bits" if packing.bits < 16 else ""
    by_block = " by block" if packing.by_block else ""
    return f"{shape.inputs} to {shape.rows}{gated}{bits}{by_block}"


def _read(path: Path) -> dict[str, Tilings]:
    try:
        return {
            key: {int(size): tiling and Tiling(*map(int, tiling)) for size, tiling in row.items()}
            for key, row in json.loads(path.read_bytes()).items()
        }
    except FileNotFoundError:
        return {}
    except (AttributeError, OSError, TypeError, ValueError) as error:
        logger.warning("Ignoring %s (%s). Run `vllm bench tune` to write it again.", path, error)
        return {}
