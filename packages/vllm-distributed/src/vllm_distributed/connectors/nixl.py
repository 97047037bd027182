"""`NixlConnector`: a server that decodes reads a prompt's blocks from the one that prefilled it."""

import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import msgspec
import torch

from vllm.api import (
    BlockKey,
    ConnectorConfig,
    EngineConfig,
    GroupTensors,
    PluginError,
    VLLMValidationError,
    checks,
)
from vllm_distributed.connectors import side_channel
from vllm_distributed.connectors.agent import Agent
from vllm_distributed.connectors.host import Entry
from vllm_distributed.connectors.offloading import Keys, OffloadingConnector
from vllm_distributed.connectors.peers import Peers
from vllm_distributed.connectors.side_channel import Ask, Offer, SideChannel

logger = logging.getLogger(__name__)

_THREADS = 16
_MAX_RANKS = 1024
_WARNING_SECONDS = 10  # Between warnings, since each request could cause one.


class NixlConnector(OffloadingConnector):
    """Blocks go from host memory to host memory, and are found by their hashes.

    So the prefill server keeps nothing for a request. Each rank here takes its own layers and heads
    from whichever ranks have them there.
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
        self._place = rank / config.parallel_config.world_size
        self._peers, self._warned = Peers(self.settings.peers), -float("inf")
        self._fetchers = ThreadPoolExecutor(_THREADS, "vllm-fetch")
        self._agent: Agent | None = None
        self._channel: SideChannel | None = None
        host = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "").strip() or "127.0.0.1"
        if self.settings.role != "kv_consumer":
            self._channel = _listen(host, self.index)
            self.address = self._channel.address
        if (
            Peers([host]).are_local() and self._peers.are_local()
        ):  # Then UCX needs no network either.
            os.environ.setdefault("UCX_NET_DEVICES", socket.if_indextoname(1))
        if self.settings.role != "kv_producer" and not self.settings.peers:
            logger.warning("This server will fetch no KV cache: --kv-transfer-peers allows none.")

    def attach(self, groups: Sequence[GroupTensors]) -> None:
        super().attach(groups)
        self._pieces, self._agent = side_channel.pieces_of(groups), Agent(self.host.segments())
        if self._channel is not None:
            self._channel.start(self.host, self._pieces, self._agent.metadata)

    def open(self, namespace: bytes | None, erase: bool) -> Keys:
        self._shared_as = namespace
        if self._channel is not None:
            self._channel.namespace = namespace
        return super().open(namespace, erase)

    def fetch(self, keys: list[BlockKey], params: Mapping[str, Any]) -> Keys:
        generation, namespace = self.host.generation, self._shared_as

        def fetch() -> list[BlockKey]:
            entries: dict[BlockKey, Entry] = {}
            try:
                if namespace is None:
                    raise ConnectionError("This server's weights have been updated.")
                whole = self._gather(params["ranks"], namespace, keys, entries, generation)
                self.host.publish(entries[key] for key in whole)
                self.count(nixl_received_bytes=sum(self.sizes[group] for group, _ in whole))
                return whole
            except (OSError, ValueError, LookupError, msgspec.DecodeError) as error:
                self.count(nixl_num_failed_transfers=1)
                if (now := time.monotonic()) > self._warned + _WARNING_SECONDS:
                    self._warned = now
                    logger.warning("Computing a prompt that another server prefilled: %s", error)
                return []
            finally:
                self.host.release(list(entries.values()))

        return self._fetchers.submit(fetch)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._fetchers.shutdown(cancel_futures=True)
        if self._agent is not None:
            self._agent.close()
        super().close()

    def _gather(
        self,
        ranks: list[Any],
        namespace: bytes,
        keys: list[BlockKey],
        entries: dict[BlockKey, Entry],
        generation: int,
    ) -> list[BlockKey]:
        """Returns the keys of which every piece has come. It adds to `entries` as it needs them."""
        lacking = {name for pieces in self._pieces for name in pieces}
        first = int(self._place * len(ranks))  # The likeliest to have this rank's pieces.
        for host, port, token in ranks[first:] + ranks[:first]:
            if not self._peers.allows(host, port):
                raise ConnectionError(f"--kv-transfer-peers doesn't allow {host!r}:{port}.")
            with socket.create_connection((host, port), side_channel.ANSWER_SECONDS) as connection:
                ask = Ask(token, namespace, keys, list(lacking))
                offer = side_channel.request_offer(connection, ask)
                concerned = [not each.keys().isdisjoint(offer.offsets) for each in self._pieces]
                keys, sources = [], []
                for index, key in enumerate(ask.keys):
                    if concerned[key[0]] and index not in offer.pages:
                        continue
                    if concerned[key[0]] or not self.sizes[key[0]]:
                        size = self.sizes[key[0]]
                        if not (
                            entry := entries.get(key) or self.host.reserve(key, size, generation)
                        ):
                            continue
                        entries[key] = entry
                        sources.append((entry, offer.pages.get(index, [])))
                    keys.append(key)
                self._read(connection, offer, sources)
            if not (lacking := lacking - offer.offsets.keys()):
                return keys
        raise ConnectionError("Its attention backend differs, or with recurrent state its -tp.")

    def _read(
        self, connection: socket.socket, offer: Offer, sources: list[tuple[Entry, list[int]]]
    ) -> None:
        assert self._agent is not None
        plans = [list(side_channel.stretches(x, offer, self.host.page)) for x in self._pieces]
        spans, entries = [], [entry for entry, _ in sources]
        for entry, there in sources:
            here = self.host.addresses(entry)
            spans += [(here[a] + i, there[b] + j, n) for a, i, b, j, n in plans[entry.key[0]]]
        self.host.hold(entries)  # A read that has timed out may yet write to them.
        release, peer = partial(self.host.release, entries), connection.getpeername()[:2]
        with self._agent.reading(peer, offer.agent, spans, side_channel.HOLD_SECONDS, release):
            side_channel.confirm_held(connection)


def _listen(host: str, index: int) -> SideChannel:
    first = checks.env_int("VLLM_NIXL_SIDE_CHANNEL_PORT", 5600)
    try:
        return SideChannel(host, first and first + index)
    except (OSError, OverflowError) as error:
        raise VLLMValidationError(
            f"NixlConnector can't listen on {host}:{first + index}: {error}. Choose another "
            "VLLM_NIXL_SIDE_CHANNEL_HOST or VLLM_NIXL_SIDE_CHANNEL_PORT."
        ) from error


def _read_address(fields: list[tuple[str, Any]]) -> list[Any]:
    if len(fields) != 3:
        checks.refuse("kv_transfer_params.remote_ranks", fields, "as the prefill server gave it")
    host, port, token = fields
    for name, text in host, token:
        if len(checks.text(name, text)) > 256:
            checks.refuse(name, text, "at most 256 characters")
    return [host[1], checks.integer(*port, 1, 65535), token[1]]
