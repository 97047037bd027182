"""What the scheduler and each rank's cache connector tell each other."""

from typing import Any, NamedTuple

# A cache group's index, and a block hash. Recurrent state is the group after the layout's last.
BlockKey = tuple[int, bytes]


class Transfer(NamedTuple):
    """A call to one of `CacheConnector`'s methods that return a future."""

    id: int
    method: str
    args: tuple[Any, ...]


class TransferReport(NamedTuple):
    """One rank's news."""

    rank: int
    done: dict[int, list[BlockKey]]  # By a transfer's id: the keys with which it succeeded.
    dropped: list[BlockKey]
    address: Any
    counters: dict[str, float]
