"""The trainer's end of a weight transfer, under upstream's names."""

import json
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from threading import Thread
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from vllm import checks
from vllm.weights.transfer import Rendezvous, TransferGroup


class ParamMeta(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # Of the whole tensor.


class WeightSource(ABC):
    @property
    @abstractmethod
    def metadata(self) -> list[ParamMeta]: ...

    @abstractmethod
    def iter_full(self) -> Iterator[tuple[str, Tensor]]:
        """In the order of `metadata`. Every rank of a sharded trainer must run it."""


class ModuleSource(WeightSource):
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        return [
            ParamMeta(name, x.dtype, tuple(x.shape)) for name, x in self._module.named_parameters()
        ]

    def iter_full(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._module.named_parameters():
            yield name, getattr(parameter, "full_tensor", parameter.detach)()


@dataclass
class WeightTransferInitRequest:
    init_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class WeightTransferUpdateRequest:
    update_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class NCCLTrainerInitInfo:
    master_address: str
    master_port: int
    world_size: int  # One, and the engine's ranks.
    packed: bool = True
    packed_buffer_size_bytes: int = 0
    packed_num_buffers: int = 0
    rank: int = field(default=0, kw_only=True)  # In the trainer. Only the first sends.


class StatelessProcessGroup(Rendezvous):
    @classmethod
    def create(cls, host: str, port: int, rank: int, world_size: int, **timeouts: object) -> Self:
        return cls(host, port, rank, world_size)


class PyNcclCommunicator(TransferGroup):
    available, disabled = True, False

    def __init__(self, group: Rendezvous, device: torch.device | str | int) -> None:
        super().__init__(group, torch.device(device))


def trainer_init(init_info: Mapping[str, Any] | NCCLTrainerInitInfo) -> TransferGroup:
    """Returns once the engine has joined."""
    info = init_info if isinstance(init_info, Mapping) else vars(init_info)
    device = torch.device("cpu")
    if kind := torch.accelerator.current_accelerator(check_available=True):
        device = torch.device(kind.type, torch.accelerator.current_device_index())
    meeting = Rendezvous(info["master_address"], info["master_port"], 0, info["world_size"])
    return TransferGroup(meeting, device)


def packed_nccl_broadcast_producer(
    iterator: Iterable[tuple[str, Tensor]],
    group: TransferGroup,
    src: int,
    post_iter_func: Callable[[tuple[str, Tensor]], Tensor],
    **buffers: object,
) -> None:
    checks.integer("src", src, 0, 0)
    group.send(map(post_iter_func, iterator))


class HTTPVLLMWeightSyncClient:
    def __init__(
        self, base_url: str, timeout: float | None = 300, api_key: str | None = None
    ) -> None:
        self.base_url, self.timeout = base_url.rstrip("/"), timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("init_weight_transfer_engine", init_info=init_info)

    def shutdown_weight_transfer_engine(self) -> None:
        self._post("shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self._post("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("update_weights", update_info=update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._post("finish_weight_update", weight_version=weight_version)

    def _post(self, route: str, **body: Any) -> None:
        url = f"{self.base_url}/{route}"
        request = urllib.request.Request(url, json.dumps(body).encode(), self._headers)
        try:
            urllib.request.urlopen(request, timeout=self.timeout).close()
        except urllib.error.HTTPError as error:
            reply = error.read().decode(errors="replace")
            raise RuntimeError(f"{url} answered {error.code}: {reply}") from None


class NCCLTrainerWeightTransferEngine:
    """`client` has the methods of `HTTPVLLMWeightSyncClient`."""

    def __init__(self, client: Any, source: WeightSource, group: TransferGroup | None) -> None:
        self.client, self.source, self.model_update_group = client, source, group

    @classmethod
    def trainer_init(
        cls, init_info: NCCLTrainerInitInfo, *, client: Any, source: WeightSource
    ) -> Self:
        if init_info.rank:
            return cls(client, source, None)
        names = "master_address", "master_port", "world_size"
        info = {name: getattr(init_info, name) for name in names} | {
            "rank_offset": 1,
            "packed": True,
        }
        group = _in_thread(partial(trainer_init, info))
        client.init_weight_transfer_engine(info)
        return cls(client, source, group.result())

    def send_weights(self) -> None:
        metadata = self.source.metadata
        if self.model_update_group is None:
            for _ in self.source.iter_full():  # The first rank's gathers need this one.
                pass
            return
        info = {
            "names": [each.name for each in metadata],
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in metadata],
            "shapes": [list(each.shape) for each in metadata],
        }
        self.client.start_weight_update()
        received = _in_thread(partial(self.client.update_weights, info))
        tensors = map(_as_declared, self.source.iter_full(), [*metadata, None])
        try:
            self.model_update_group.send(tensors, given_up=received.done)
        except Exception as error:
            error.add_note(f"The engine's answer: {received.exception()}")
            raise
        received.result()
        self.client.finish_weight_update()

    def shutdown(self) -> None:
        if self.model_update_group is not None:
            self.model_update_group.destroy()


def _as_declared(pair: tuple[str, Tensor], declared: ParamMeta | None) -> Tensor:
    """The engine names and reads each tensor by its place in the metadata."""
    name, tensor = pair
    if declared != (found := (name, tensor.dtype, tuple(tensor.shape))):
        raise ValueError(f"The source gave {found}, where its metadata has {declared}.")
    return tensor


def _in_thread(call: Callable[[], Any]) -> Future[Any]:
    """One that doesn't keep the program from ending, and that uses this thread's device."""
    future: Future[Any] = Future()
    available = torch.accelerator.is_available()
    index = torch.accelerator.current_device_index() if available else None

    def run() -> None:
        try:
            if index is not None:
                torch.accelerator.set_device_index(index)
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
