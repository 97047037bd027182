"""The `mp` executor on several machines: machine 0 has the engine, whose calls the rest relay."""

import logging
import socket
import threading
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import wait
from typing import Any

import msgspec
import torch.distributed as dist

from vllm.api import STORE_TIMEOUT, VERSION, EngineConfig, VLLMValidationError
from vllm_distributed import codec
from vllm_distributed.frames import listen, receive_frame, send_frame
from vllm_distributed.meeting import own_ranks
from vllm_distributed.processes import Call, Processes, RankHandle
from vllm_distributed.worker import RankError

logger = logging.getLogger(__name__)

_PORT_KEY = "vllm/calls"
# Of a worker's. Its others take code, which nothing on a network may send.
_METHODS = "loaded", "forward", "draft_tokens", "sample", "result", "transfer", "reports"
_HELLO_SECONDS = 10
_HELLO_BYTES = 2**20
_MESSAGE_BYTES = 2**40
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # A lost machine: 30 s.


class _Hello(msgspec.Struct):
    """A rank of another machine has two connections: one for calls, and one for its failure."""

    rank: int
    is_status: bool
    settings: dict[str, str]


class _Link:
    """As much of a `Connection` as a `RankHandle` needs."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, value: Any) -> None:
        send_frame(self.socket, codec.encode(value))

    def recv(self) -> Any:
        try:
            return codec.decode(receive_frame(self.socket, _MESSAGE_BYTES))
        except OSError as error:
            raise EOFError from error

    def shut_down(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


class _Remote(RankHandle):
    encode = staticmethod(codec.encode)
    results: _Link
    status: _Link

    def __init__(self, rank: int, calls: _Link, status: _Link) -> None:
        super().__init__(rank, calls, status)

    def send_bytes(self, message: bytes) -> None:
        send_frame(self.results.socket, message)

    def death(self) -> RankError:
        return RankError(f"The machine of rank {self.rank} has stopped, or can't be reached.")

    def kill(self) -> None:
        self.results.shut_down()
        self.status.shut_down()


class Machines(Processes):
    def start(self, config: EngineConfig) -> None:
        nodes = config.nodes_config
        assert nodes is not None
        if nodes.node_rank:
            raise VLLMValidationError(
                f"Machine {nodes.node_rank} runs no engine. Start it with `vllm serve --headless`."
            )
        try:
            meeting = listen(nodes.master_addr, nodes.master_port)
        except OSError as error:
            raise VLLMValidationError(
                f"Can't listen on {nodes.master_addr}:{nodes.master_port}: {error}. --master-addr "
                "must be an address of machine 0, and --master-port free there."
            ) from error
        self._store = dist.TCPStore(
            nodes.master_addr,
            nodes.master_port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=meeting.detach(),
        )
        super().start(config)
        others = range(len(self.handles), config.parallel_config.world_size)
        logger.info("Waiting for %d more machines to join.", nodes.nnodes - 1)
        with listen(nodes.master_addr, 0) as listener:
            self._store.set(_PORT_KEY, str(listener.getsockname()[1]))
            links = self._await(listener, others, _settings(config))
        self.handles += (_Remote(rank, links[rank, False], links[rank, True]) for rank in others)

    def close(self) -> None:
        super().close()
        vars(self).pop("_store", None)

    def _await(
        self, listener: socket.socket, ranks: range, settings: dict[str, str]
    ) -> dict[tuple[int, bool], _Link]:
        links: dict[tuple[int, bool], _Link] = {}
        while len(links) < 2 * len(ranks):
            if listener not in wait([listener, *(each.status for each in self.handles)]):
                raise self.wait_for_failure()
            connection, _ = listener.accept()
            try:
                connection.settimeout(_HELLO_SECONDS)
                hello = msgspec.msgpack.decode(receive_frame(connection, _HELLO_BYTES), type=_Hello)
                refusal = _differences(settings, hello.settings)
                if not refusal and (
                    hello.rank not in ranks or (hello.rank, hello.is_status) in links
                ):
                    refusal = "Two machines have the same --node-rank."
                send_frame(connection, refusal.encode())
            except (OSError, msgspec.DecodeError):
                connection.close()
                continue
            if refusal:
                connection.close()
                for link in links.values():
                    link.close()
                raise VLLMValidationError(refusal)
            links[hello.rank, hello.is_status] = _Link(connection)
        return links


def follow(config: EngineConfig) -> None:
    """Returns when the engine has ended, and raises if one of this machine's ranks ends first."""
    nodes = config.nodes_config
    assert nodes is not None
    logger.info("Waiting for machine 0, at %s:%d.", nodes.master_addr, nodes.master_port)
    address = nodes.master_addr, _ask_port(nodes.master_addr, nodes.master_port)
    processes, links = Processes(), {}
    try:
        for key in ((rank, kind) for rank in own_ranks(config) for kind in (False, True)):
            connection = socket.create_connection(address)
            links[key] = _Link(connection)
            send_frame(connection, msgspec.msgpack.encode(_Hello(*key, _settings(config))))
            if refusal := receive_frame(connection, _HELLO_BYTES):
                raise VLLMValidationError(refusal.decode(errors="replace"))
        processes.start(config)
        logger.info("This machine has joined, with %d ranks.", len(processes.handles))
        for handle in processes.handles:
            for relay in _relay_calls, _relay_results:
                arguments = handle, links[handle.rank, False]
                threading.Thread(target=relay, args=arguments, daemon=True).start()
        upward: list[Any] = [link for (_, is_status), link in links.items() if is_status]
        ready = wait([*upward, *(handle.status for handle in processes.handles)])
        if not any(link in ready for link in upward):
            failure = processes.wait_for_failure()
            with suppress(OSError):
                upward[0].send(failure)
                wait(upward, _HELLO_SECONDS)  # Or the engine might first see a connection end.
            raise failure
        logger.info("The engine on machine 0 has ended.")
    finally:
        processes.kill()
        for link in links.values():
            link.shut_down()


def _ask_port(host: str, port: int) -> int:
    """First a plain connection, since a signal can't interrupt the store's own wait."""
    while True:
        with suppress(OSError), socket.create_connection((host, port), _HELLO_SECONDS):
            break
        threading.Event().wait(0.5)
    return int(dist.TCPStore(host, port, timeout=STORE_TIMEOUT).get(_PORT_KEY))


def _relay_calls(handle: RankHandle, link: _Link) -> None:
    try:
        with suppress(EOFError, OSError):
            while True:
                call: Call = link.recv()
                if call[0] not in _METHODS:
                    raise RankError(f"Another machine has called {call[0]!r:.100}.")
                handle.send_bytes(handle.encode(call))
    finally:
        link.shut_down()


def _relay_results(handle: RankHandle, link: _Link) -> None:
    try:
        with suppress(EOFError, OSError):
            while True:
                link.send(handle.results.recv())
    finally:
        link.shut_down()


def _settings(config: EngineConfig) -> dict[str, str]:
    """Each machine reads its own flags, and these must come out alike."""
    model, speculation = config.model_config, config.speculative_config
    of_model = "architecture", "vocab_size", "dtype", "max_model_len", "quantization", "seed"
    values = {
        "version": VERSION,
        "nnodes": config.nodes_config and config.nodes_config.nnodes,
        "device": config.device_config.platform,
        "enforce_eager": config.device_config.enforce_eager,
        "max_cudagraph_capture_size": config.device_config.max_cudagraph_capture_size,
        "block_size": config.cache_config.block_size,
        "kv_cache_dtype": config.cache_config.kv_cache_dtype,
        "LoRA settings": config.lora_config,
        "speculation": speculation and (speculation.method, speculation.num_speculative_tokens),
        "cache connector": config.connector_config and config.connector_config.name,
        **{name: getattr(model, name) for name in of_model},
        **asdict(config.parallel_config),
        **asdict(config.scheduler_config),
    }
    return {name: str(value) for name, value in values.items()}


def _differences(own: dict[str, str], other: dict[str, str]) -> str:
    unlike = [f"{x} is {own[x]} or {other.get(x)!s:.80}" for x in own if own[x] != other.get(x)]
    return f"All machines need the same flags, but {', and '.join(unlike)}." if unlike else ""
