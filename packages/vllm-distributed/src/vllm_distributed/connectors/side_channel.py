"""How one rank learns where another's blocks lie, and has them held still while it reads them."""

import hmac
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256

import msgspec

from vllm.api import GroupTensors
from vllm_distributed.connectors.host import HostCache
from vllm_distributed.frames import listen, receive_frame, send_frame

ANSWER_SECONDS = 3  # An answer needs nothing of the peer's engine.
HOLD_SECONDS = 30
_MESSAGE_BYTES = 2**26
_CONNECTIONS = 256

# For each group: by the hash of a piece's name, its offset in a block and its size.
Pieces = list[dict[bytes, tuple[int, int]]]


class Ask(msgspec.Struct):
    token: str
    namespace: bytes
    keys: list[tuple[int, bytes]]
    pieces: list[bytes]


class Offer(msgspec.Struct):
    refusal: str | None = None
    agent: bytes = b""  # NIXL's metadata.
    page: int = 1  # In bytes.
    offsets: dict[bytes, int] = {}  # Of the pieces that it has, of those asked for.
    pages: dict[int, list[int]] = {}  # By a key's index: its pages' addresses.


class SideChannel:
    """Blocks are held only while a peer's connection is open, and for a limited time."""

    def __init__(self, host: str, port: int) -> None:
        self._listener = listen(host, port)
        # Only those whom the API has answered know the token.
        self.address = host, self._listener.getsockname()[1], secrets.token_hex(16)
        self.namespace: bytes | None = None
        self._threads = ThreadPoolExecutor(_CONNECTIONS, "vllm-offer")
        self._accepting = threading.Thread(target=self._accept, name="vllm-accept", daemon=True)

    def start(self, host: HostCache, pieces: Pieces, agent: bytes) -> None:
        self._host, self._agent = host, agent
        self._offsets = {name: at for group in pieces for name, (at, _) in group.items()}
        self._accepting.start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        if self._accepting.is_alive():
            self._accepting.join()
        self._listener.close()
        self._threads.shutdown(cancel_futures=True)

    def _accept(self) -> None:
        with suppress(OSError, RuntimeError):  # It is closed, or the interpreter is exiting.
            while True:
                with suppress(ConnectionError):
                    self._threads.submit(self._answer, self._listener.accept()[0])

    def _answer(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, msgspec.DecodeError):
            connection.settimeout(ANSWER_SECONDS)
            ask = msgspec.msgpack.decode(receive_frame(connection, _MESSAGE_BYTES), type=Ask)
            generation, offer = self._host.generation, Offer()
            if not hmac.compare_digest(ask.token.encode(), self.address[2].encode()):
                offer.refusal = "remote_engine_id is not this server's, which may have restarted"
            elif ask.namespace != self.namespace:
                offer.refusal = "our weights, dtypes, context lengths or block sizes differ"
            else:
                offer.offsets = {x: self._offsets[x] for x in ask.pieces if x in self._offsets}
            entries = self._host.acquire(ask.keys if offer.offsets else (), generation)
            try:
                if entries:
                    places = {key: index for index, key in enumerate(ask.keys)}
                    offer.agent, offer.page = self._agent, self._host.page
                    offer.pages = {places[x.key]: self._host.addresses(x) for x in entries}
                send_frame(connection, msgspec.msgpack.encode(offer))
                connection.settimeout(HOLD_SECONDS)
                receive_frame(connection, 0)
                send_frame(connection, b"")
            finally:
                self._host.release(entries)


def request_offer(connection: socket.socket, ask: Ask) -> Offer:
    send_frame(connection, msgspec.msgpack.encode(ask))
    offer = msgspec.msgpack.decode(receive_frame(connection, _MESSAGE_BYTES), type=Offer)
    if offer.refusal is not None:
        raise ConnectionError(f"It answered {offer.refusal!r:.200}.")
    return offer


def confirm_held(connection: socket.socket) -> None:
    """After reading. Raises unless the peer has held the blocks still all along."""
    send_frame(connection, b"")
    receive_frame(connection, 0)


def pieces_of(groups: Sequence[GroupTensors]) -> Pieces:
    pieces: Pieces = [{} for _ in groups]
    for group, own in zip(groups, pieces, strict=True):
        at = 0
        for name, size in group.pieces:
            own[sha256(name.encode()).digest()[:16]] = at, size
            at += size
    return pieces


def stretches(
    own: Mapping[bytes, tuple[int, int]], offer: Offer, page: int
) -> Iterator[tuple[int, int, int, int, int]]:
    """What to read of each block: a page and an offset here, the same there, and a length."""
    runs: list[list[int]] = []
    for name, (here, size) in own.items():
        if (there := offer.offsets.get(name)) is None:
            continue
        if runs and (here, there) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1][2] += size
        else:
            runs.append([here, there, size])
    for here, there, size in runs:
        while size:
            length = min(size, page - here % page, offer.page - there % offer.page)
            yield (*divmod(here, page), *divmod(there, offer.page), length)
            here, there, size = here + length, there + length, size - length
