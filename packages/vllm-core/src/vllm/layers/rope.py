"""Rotary position embeddings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm.exceptions import CheckpointError
from vllm.layers.batch import Batch


class Rope:
    """The rotation that a Transformers config describes.

    `layer_type` picks among a config's several. `interleaved` pairs neighbouring features.
    """

    config: Any = None
    layer_type: str | None = None

    def __init__(
        self,
        hf_config: Any,
        head_dim: int,
        *,
        layer_type: str | None = None,
        interleaved: bool = False,
    ) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        self.config, self.layer_type, self.interleaved = hf_config, layer_type, interleaved
        self.key: Any = type(self), id(hf_config), head_dim, layer_type  # Equal for equal tables.
        parameters = hf_config.rope_parameters
        self._parameters = parameters = parameters[layer_type] if layer_type else parameters
        kind = parameters.get("rope_type", "default")
        # Proportional RoPE pairs features across the whole head, and leaves the last pairs still.
        share = 1 if kind == "proportional" else parameters.get("partial_rotary_factor", 1)
        self.dim = int(head_dim * share)
        self._scaled = ROPE_INIT_FUNCTIONS.get(kind)
        if self._scaled is None and kind != "default":
            raise CheckpointError(
                f"The RoPE scaling type {kind!r} in config.json is not one of default, "
                f"{', '.join(ROPE_INIT_FUNCTIONS)}."
            )

    def table(self, length: int, device: torch.device) -> Tensor:
        """float32 [length, dim]: cosines, then sines.

        A scaling that depends on the sequence's length is that of one with `length` tokens.
        """
        if self._scaled is None:
            exponents = torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim
            frequencies, gain = 1 / self._parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, gain = self._scaled(
                self.config, seq_len=length, layer_type=self.layer_type
            )
        positions = torch.arange(length, dtype=torch.float32, device=device)
        angles = positions.outer(frequencies.to(device))
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(gain)


class MRope(Rope):
    """M-RoPE: frequency i turns with a token's coordinate on the axis `axes[i]`.

    Text has one coordinate on all axes, which is just a row of the table. So only a step with an
    image's tokens does more work than with plain RoPE, and it does that once for all layers.
    """

    def __init__(self, hf_config: Any, head_dim: int, axes: Sequence[int], **options: Any) -> None:
        super().__init__(hf_config, head_dim, **options)
        self.axes = list(axes)
        if original_length(hf_config, self.layer_type):
            kind = self._parameters["rope_type"]
            raise CheckpointError(f"The RoPE scaling {kind!r} isn't implemented with M-RoPE.")
        if 2 * len(axes) != self.dim:
            raise CheckpointError(
                f"mrope_section in config.json covers {len(axes)} frequencies, and the model's "
                f"RoPE has {self.dim // 2}."
            )

    def look_up(self, table: Tensor, axes: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """A table for the step, and each token's row of it. `axes` has that of each column."""
        if (coordinates := batch.coordinates) is None:  # A draft model's step.
            return table, batch.positions
        if not batch.inputs:
            return table, coordinates[:, 0]

        def by_token() -> tuple[Tensor, Tensor]:
            rows = torch.arange(len(coordinates), dtype=torch.int32, device=table.device)
            return table.gather(0, coordinates.long()[:, axes]), rows

        return batch.derive(self.key, by_token)


def original_length(hf_config: Any, layer_type: str | None = None) -> int | None:
    """The length past which a sequence gets other frequencies, at all of its positions."""
    parameters = hf_config.rope_parameters[layer_type] if layer_type else hf_config.rope_parameters
    if (kind := parameters.get("rope_type")) == "longrope":
        key = "original_max_position_embeddings"
        return getattr(hf_config, key, None) or parameters[key]
    return hf_config.max_position_embeddings if kind == "dynamic" else None


class RopeTables:
    """A model's tables by position, of which some may depend on the sequence's length.

    Only long sequences reach the rows past `original_length`. Those before it are swapped in place,
    so kernels and graphs read one table and know nothing of this.
    """

    def __init__(self, max_model_len: int) -> None:
        self.original_length = 0  # If any table depends on the length.
        self._max_model_len, self._long = max_model_len, False
        self._swapped: list[tuple[Tensor, Tensor, Tensor]] = []  # The rows, then short and long.

    def add(
        self, tabulate: Callable[[int], Tensor], hf_config: Any, layer_type: str | None = None
    ) -> Tensor:
        """`tabulate` gives a row for each position of a sequence of the given length."""
        original = hf_config and original_length(hf_config, layer_type)
        if original is None or original >= self._max_model_len:
            return tabulate(self._max_model_len)
        if self.original_length not in (0, original):
            raise CheckpointError(
                f"Its layers change their RoPE at both {self.original_length} and {original} "
                "tokens. Set max_model_len to no more than the greater."
            )
        short, table = tabulate(original), tabulate(self._max_model_len)
        self._swapped.append((table[:original], short, table[:original].clone()))
        table[:original], self.original_length = short, original
        return table

    def use(self, long: bool) -> None:
        if long != self._long:
            for rows, if_short, if_long in self._swapped:
                rows.copy_(if_long if long else if_short)
            self._long = long
