"""`NixlConnector`: a server that decodes reads a prompt's blocks from the one that prefilled it."""

import hmac
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import msgspec
import torch
from torch import Tensor

from vllm.api import (
    BlockKey,
    ConnectorConfig,
    EngineConfig,
    PluginError,
    VLLMValidationError,
    checks,
)
from vllm_distributed.connectors.agent import Agent
from vllm_distributed.connectors.offloading import Keys, OffloadingConnector
from vllm_distributed.connectors.peers import Peers
from vllm_distributed.frames import listen, receive_frame, send_frame

logger = logging.getLogger(__name__)

_DIAL_SECONDS = 3  # Also for the peer's answers, which need nothing of its engine.
_READ_SECONDS = 30
_THREADS = 16  # That fetch, and again that serve.
_MESSAGE_BYTES = 2**26
_MAX_RANKS = 1024
_WARNING_SECONDS = 10  # Between warnings, since each request could cause one.


class _Ask(msgspec.Struct):
    token: str
    namespace: bytes
    keys: list[tuple[int, bytes]]


class _Offer(msgspec.Struct):
    refusal: str | None = None
    agent: bytes = b""  # NIXL's metadata.
    pages: list[tuple[int, list[int]]] = []  # A key's index, and its pages' addresses.


class NixlConnector(OffloadingConnector):
    """Blocks go from host memory to host memory, and are found by their hashes.

    So the prefill server keeps nothing for a request. It holds blocks still only while a peer's
    connection is open, and confirms at the end that it did. Without that, they are a miss.
    """

    @classmethod
    def check(cls, config: ConnectorConfig) -> None:
        Peers(config.peers)
        checks.env_int("VLLM_NIXL_SIDE_CHANNEL_PORT", 0)

    @classmethod
    def is_shared(cls, config: ConnectorConfig) -> bool:
        return True

    @classmethod
    def read_params(cls, params: Mapping[str, Any]) -> dict[str, Any]:
        def field(name: str) -> tuple[str, Any]:
            return f"kv_transfer_params.{name}", params.get(name)

        roles = "do_remote_decode", "do_remote_prefill"
        read: dict[str, Any] = {x: checks.boolean(field(x)[0], field(x)[1] or False) for x in roles}
        if read["do_remote_prefill"]:
            first = [field(name) for name in ("remote_host", "remote_port", "remote_engine_id")]
            name, others = field("remote_ranks")
            if len(others := checks.items(name, others or ())) >= _MAX_RANKS:
                checks.refuse(name, others, f"fewer than {_MAX_RANKS} ranks")
            rest = ([(name, x) for x in checks.items(name, other)] for other in others)
            read["ranks"] = [_read_address(each) for each in (first, *rest)]
        return read

    @classmethod
    def reply_params(cls, addresses: Sequence[Any]) -> dict[str, Any] | None:
        if addresses[0] is None:
            return None
        (host, port, token), *others = addresses
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [],
            "remote_engine_id": token,
            "remote_host": host,
            "remote_port": port,
            "remote_ranks": [list(other) for other in others],
        }

    def __init__(
        self, config: EngineConfig, rank: int, device: torch.device, block_bytes: Sequence[int]
    ) -> None:
        if find_spec("nixl") is None:
            raise PluginError("NixlConnector needs the extra 'nixl' of vllm-distributed.")
        super().__init__(config, rank, device, block_bytes)
        self.count(nixl_num_failed_transfers=0, nixl_received_bytes=0)
        self._ranks = config.parallel_config.world_size
        self._peers, self._warned = Peers(self.settings.peers), -float("inf")
        self._fetchers = ThreadPoolExecutor(_THREADS, "vllm-fetch")
        self._servers: list[threading.Thread] = []
        self._agent: Agent | None = None
        self._listener: socket.socket | None = None
        host = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "").strip() or "127.0.0.1"
        if self.settings.role != "kv_consumer":
            self._listen(host)
        if Peers([host]).are_local() and self._peers.are_local():  # Then UCX needs no network.
            os.environ.setdefault("UCX_NET_DEVICES", socket.if_indextoname(1))
        if self.settings.role != "kv_producer" and not self.settings.peers:
            logger.warning("This server will fetch no KV cache: --kv-transfer-peers allows none.")

    def attach(self, groups: Sequence[Sequence[Tensor]], layout: str) -> None:
        super().attach(groups, layout)
        self._agent = Agent(self.host.segments(), self.host.page)
        for _ in range(_THREADS if self._listener else 0):
            self._servers.append(threading.Thread(target=self._serve, daemon=True))
            self._servers[-1].start()

    def fetch(self, keys: list[BlockKey], params: Mapping[str, Any]) -> Keys:
        generation, namespace = self.host.generation, self.namespace

        def fetch() -> list[BlockKey]:
            try:
                if namespace is None:
                    raise ConnectionError("This server's weights have been updated.")
                if len(ranks := params["ranks"]) != self._ranks:
                    raise ConnectionError(f"It has {len(ranks)} ranks, and this {self._ranks}.")
                host, port, token = ranks[self.rank]
                if not self._peers.allows(host, port):
                    raise ConnectionError(f"--kv-transfer-peers doesn't allow {host!r}:{port}.")
                with socket.create_connection((host, port), _DIAL_SECONDS) as connection:
                    return self._fetch(connection, _Ask(token, namespace, keys), generation)
            except (OSError, msgspec.DecodeError) as error:
                self.count(nixl_num_failed_transfers=1)
                if (now := time.monotonic()) > self._warned + _WARNING_SECONDS:
                    self._warned = now
                    logger.warning("Computing a prompt that another server prefilled: %s", error)
                return []

        return self._fetchers.submit(fetch)

    def close(self) -> None:
        if self._listener is not None:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            for thread in self._servers:
                thread.join()
            self._listener.close()
        self._fetchers.shutdown(cancel_futures=True)
        if self._agent is not None:
            self._agent.close()
        super().close()

    def _listen(self, host: str) -> None:
        first = checks.env_int("VLLM_NIXL_SIDE_CHANNEL_PORT", 5600)
        port = first and first + self.index
        try:
            self._listener = listen(host, port)
        except (OSError, OverflowError) as error:
            raise VLLMValidationError(
                f"NixlConnector can't listen on {host}:{port}: {error}. Choose another "
                "VLLM_NIXL_SIDE_CHANNEL_HOST or VLLM_NIXL_SIDE_CHANNEL_PORT."
            ) from error
        port = self._listener.getsockname()[1]
        # Only those whom the API has answered know the token.
        self.address = host, port, secrets.token_hex(16)

    def _fetch(self, connection: socket.socket, ask: _Ask, generation: int) -> list[BlockKey]:
        assert self._agent is not None
        send_frame(connection, msgspec.msgpack.encode(ask))
        offer = msgspec.msgpack.decode(receive_frame(connection, _MESSAGE_BYTES), type=_Offer)
        if offer.refusal is not None:
            raise ConnectionError(f"It answered {offer.refusal!r:.200}.")
        offered = dict(offer.pages)
        entries, local, remote = [], [], []
        for index in sorted(offered.keys() & range(len(ask.keys))):
            key = ask.keys[index]
            if (entry := self.host.reserve(key, self.sizes[key[0]], generation)) is None:
                break
            entries.append(entry)
            local += self.host.addresses(entry)
            remote += offered[index]
        peer = connection.getpeername()[:2]
        # A read that can't be stopped may yet write to those pages, so the agent releases them.
        with self._agent.reading(
            peer, offer.agent, local, remote, _READ_SECONDS, lambda: self.host.release(entries)
        ):
            send_frame(connection, b"")
            receive_frame(connection, 0)  # It has held them still all along.
            self.host.publish(entries)
        self.count(nixl_received_bytes=sum(self.sizes[entry.key[0]] for entry in entries))
        return [entry.key for entry in entries]

    def _serve(self) -> None:
        assert self._listener is not None
        while True:
            try:
                connection, _ = self._listener.accept()
            except ConnectionError:
                continue
            except OSError:
                return
            with connection, suppress(OSError, msgspec.DecodeError):
                connection.settimeout(_DIAL_SECONDS)
                message = receive_frame(connection, _MESSAGE_BYTES)
                self._offer(connection, msgspec.msgpack.decode(message, type=_Ask))

    def _offer(self, connection: socket.socket, ask: _Ask) -> None:
        assert self._agent is not None
        generation, refusal = self.host.generation, None
        if not hmac.compare_digest(ask.token.encode(), self.address[2].encode()):
            refusal = "remote_engine_id is not this server's, which may have restarted"
        elif ask.namespace != self.namespace:
            refusal = "our weights, dtypes, context lengths, block sizes, devices or ranks differ"
        if refusal is not None:
            return send_frame(connection, msgspec.msgpack.encode(_Offer(refusal)))
        entries = self.host.acquire(ask.keys, generation)
        try:
            places = {key: index for index, key in enumerate(ask.keys)}
            pages = [(places[entry.key], self.host.addresses(entry)) for entry in entries]
            send_frame(
                connection, msgspec.msgpack.encode(_Offer(None, self._agent.metadata, pages))
            )
            connection.settimeout(_READ_SECONDS)
            receive_frame(connection, 0)
            send_frame(connection, b"")
        finally:
            self.host.release(entries)


def _read_address(fields: list[tuple[str, Any]]) -> list[Any]:
    if len(fields) != 3:
        checks.refuse("kv_transfer_params.remote_ranks", fields, "as the prefill server gave it")
    host, port, token = fields
    for name, text in host, token:
        if len(checks.text(name, text)) > 256:
            checks.refuse(name, text, "at most 256 characters")
    return [host[1], checks.integer(*port, 1, 65535), token[1]]
