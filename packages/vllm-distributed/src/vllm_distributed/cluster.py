"""The `ray` executor: ranks as actors of a Ray cluster."""

import gc
import os
import pickle
import socket
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ray
import torch.distributed as dist
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vllm.api import (
    PLATFORMS,
    STORE_TIMEOUT,
    EngineConfig,
    Handover,
    VLLMValidationError,
    check_division,
    checks,
)
from vllm_distributed.executor import Ranks, RanksExecutor
from vllm_distributed.worker import RankError, failure_of, start_worker

_PLACEMENT_SECONDS = 60
_CHECK_SECONDS = 0.5
_DEATH_SECONDS = 3
_PASSED_ON = "VLLM_", "NCCL_", "HF_"  # Of the engine's variables, where a machine has no value.


class Actor:
    def __init__(self) -> None:
        self._failure: Exception | None = None

    def locate(self, resource: str, variable: str | None) -> tuple[str, str]:
        """Its machine's address, and the device that Ray gave it."""
        host = ray.util.get_node_ip_address()
        if variable is None:
            return host, ""
        # Ray may have been told to leave the variable alone, so it's read only as a last resort.
        given = ray.get_runtime_context().get_accelerator_ids().get(resource)
        return host, given[0] if given else os.environ[variable]

    def open_store(self) -> int:
        """Where the ranks will meet. Returns the port."""
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def load(
        self,
        handover: Handover,
        rank: int,
        among: tuple[int, int],
        meeting: tuple[str, int],
        variables: tuple[dict[str, str], dict[str, str]],
    ) -> None:
        self._rank, (defaults, overrides) = rank, variables
        os.environ.update(defaults | os.environ | overrides)
        try:
            store = dist.TCPStore(*meeting, timeout=STORE_TIMEOUT)
            self._worker = start_worker(handover.take(), rank, *among, store)
            gc.freeze()
        except Exception as error:
            self._failure = failure_of(rank, error)

    def call(self, message: bytes, answer: bool) -> Any:
        if self._failure is None:
            try:
                method, args = pickle.loads(message)
                return getattr(self._worker, method)(*args)
            except Exception as error:
                self._failure = failure_of(self._rank, error)
        if answer:
            raise RankError(f"Rank {self._rank} has failed.")
        return None

    def failure(self) -> Exception | None:
        return self._failure


class Actors(Ranks):
    def __init__(self) -> None:
        self._all: list[Any] = []
        self._placement: Any = None
        self._killed = threading.Event()

    def start(self, config: EngineConfig) -> None:
        _join(config)
        devices = PLATFORMS.load(config.device_config.platform).ray_devices
        resource, variable = devices or ("CPU", None)
        self._make_actors(config, resource)
        locations = ray.get([actor.locate.remote(resource, variable) for actor in self._all])
        # A stage's ranks talk the most, so they should share a machine.
        hosts = [host for host, _ in locations]
        order = sorted(
            range(len(locations)), key=lambda i: (hosts.index(hosts[i]), locations[i][1])
        )
        self._all, locations = [self._all[i] for i in order], [locations[i] for i in order]
        meeting = locations[0][0], ray.get(self._all[0].open_store.remote())
        handover = Handover.of(config)
        passed = {name: x for name, x in os.environ.items() if name.startswith(_PASSED_ON)}
        for rank, (host, _) in enumerate(locations):
            local = [other for other, location in enumerate(locations) if location[0] == host]
            # Ranks can use each other's memory only if they see the same devices.
            seen = {variable: ",".join(locations[other][1] for other in local)} if variable else {}
            among = local.index(rank), len(local)
            self._all[rank].load.remote(handover, rank, among, meeting, (passed, seen))

    def tell(self, ranks: Sequence[int], method: str, *args: Any) -> None:
        message = pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL)
        for rank in ranks:
            self._all[rank].call.remote(message, False)

    def ask(self, rank: int, method: str) -> Callable[[float | None], Any]:
        get = partial(ray.get, self._all[rank].call.remote(pickle.dumps((method, ())), True))
        return lambda seconds: get(timeout=seconds)

    def wait_for_failure(self) -> Exception:
        asked: dict[Any, int] = {}
        # Once Ray is shut down, a call to an actor would start it again.
        while not self._killed.wait(_CHECK_SECONDS) and ray.is_initialized():
            death, failure = self._look(asked, _CHECK_SECONDS)
            if failure and not death:  # It may follow from a death that Ray has yet to notice.
                death, _ = self._look(asked, _DEATH_SECONDS)
            if cause := death or failure:
                return cause
        return RankError("The ranks were stopped.")

    def kill(self) -> None:
        self._killed.set()
        for actor in self._all if ray.is_initialized() else ():
            ray.kill(actor)

    def close(self) -> None:
        if self._placement is not None and ray.is_initialized():
            ray.util.remove_placement_group(self._placement)

    def _look(
        self, asked: dict[Any, int], seconds: float
    ) -> tuple[Exception | None, Exception | None]:
        """A death and a failure, if there are any. `asked` keeps the questions of busy ranks."""
        for rank in set(range(len(self._all))).difference(asked.values()):
            asked[self._all[rank].failure.remote()] = rank
        death = failure = None
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=seconds)[0]:
            rank = asked.pop(answer)
            try:
                failure = ray.get(answer) or failure
            except ray.exceptions.RayError as error:
                death = RankError(f"Rank {rank} has died. {error}")
        return death, failure

    def _make_actors(self, config: EngineConfig, resource: str) -> None:
        count = config.parallel_config.world_size
        if (placement := ray.util.get_current_placement_group()) is not None:
            bundles = [-1] * count  # The caller's own, as when the engine runs in an actor.
            devices = sum(bundle.get(resource, 0) for bundle in placement.bundle_specs)
        else:
            bundles, devices = list(range(count)), ray.cluster_resources().get(resource, 0)
        if config.parallel_config.devices > devices:
            check_division(config, int(devices))
        if placement is None:
            self._placement = placement = ray.util.placement_group([{resource: 1}] * count, "PACK")
            if not placement.wait(_PLACEMENT_SECONDS):
                raise VLLMValidationError(
                    f"Ray's cluster has not had {count} of {resource} free in "
                    f"{_PLACEMENT_SECONDS} s. `ray status` shows what holds them."
                )
        usual = {"CPU": "num_cpus", "GPU": "num_gpus"}.get(resource)
        needs = {"num_cpus": 0} | ({usual: 1} if usual else {"resources": {resource: 1}})
        kind: Any = ray.remote(Actor)
        for bundle in bundles:
            strategy = PlacementGroupSchedulingStrategy(placement, bundle)
            self._all.append(kind.options(scheduling_strategy=strategy, **needs).remote())


def _join(config: EngineConfig) -> None:
    """The caller's session, or else a running cluster, or else one of this machine alone."""
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address=os.environ.get("RAY_ADDRESS") or "auto")
    except ConnectionError:
        if os.environ.get("RAY_ADDRESS"):
            raise
        if (replicas := config.parallel_config.data_parallel_size) > 1:
            expected = "1 unless a Ray cluster is running. Start one with `ray start --head`"
            checks.refuse("data_parallel_size", replicas, expected)
        ray.init(address="local", include_dashboard=False)


class RayExecutor(RanksExecutor):
    make_ranks = Actors

    @classmethod
    def check_parallel(cls, config: EngineConfig) -> None:
        check_division(config)
