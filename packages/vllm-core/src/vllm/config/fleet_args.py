"""The arguments behind `vllm.config.fleet`."""

# ruff: noqa: RUF009 (the calls make dataclass fields)

import os
from dataclasses import dataclass, fields
from typing import Any

from vllm import checks
from vllm.config.fleet import ConnectorConfig, EventsConfig, NodesConfig
from vllm.config.options import option
from vllm.plugins.kinds import CACHE_CONNECTORS, EVENT_PUBLISHERS

_GIB = 2**30
_DISK_GIB = 64
_OFFLOADING = "OffloadingConnector"
_ROLES = "kv_both", "kv_producer", "kv_consumer"
_TRANSFER_KEYS = "kv_connector", "kv_role", "kv_connector_extra_config"
# These choose among upstream's ways to the same result.
_IDLE_TRANSFER_KEYS = (
    "engine_id",
    "kv_buffer_device",
    "kv_buffer_size",
    "kv_ip",
    "kv_port",
    "kv_rank",
    "kv_parallel_size",
    "kv_load_failure_policy",
    "enable_permute_local_kv",
)


@dataclass(kw_only=True)
class FleetArgs:
    # A cache beyond the device.
    kv_offloading_size: float | None = option(
        None, "GiB of host memory for KV cache blocks, over all of a replica's ranks."
    )
    kv_offloading_backend: str = option("native", "What offloads them.", choices=("native",))
    kv_offloading_disk_path: str | None = option(
        None, "A folder that keeps offloaded blocks across restarts."
    )
    kv_offloading_disk_size: float | None = option(
        None, f"The most GiB that a replica keeps in that folder. Default: {_DISK_GIB}."
    )
    kv_transfer_config: dict | None = option(
        None, "A cache connector: its kv_connector, kv_role and kv_connector_extra_config."
    )
    kv_transfer_peers: list | None = option(
        None, "Hosts or networks that KV cache may be fetched from, as HOST, CIDR or either:PORT."
    )
    kv_events_config: dict | None = option(
        None, "Publishes cache events: enable_kv_cache_events, endpoint, topic and others."
    )

    # Several machines.
    nnodes: int = option(1, "The number of machines that share the model's ranks.", short="-n")
    node_rank: int = option(0, "Which of those machines this is. 0 serves.", low=0, short="-r")
    master_addr: str = option("127.0.0.1", "The address of machine 0.")
    master_port: int = option(29501, "The port on which machine 0 awaits the others.")


def resolve_fleet(args: Any) -> dict[str, Any]:
    """From `EngineArgs`, these sections of `EngineConfig`. It needs no model and no device."""
    return {
        "connector_config": _connector(args),
        "events_config": _events(args.kv_events_config),
        "nodes_config": _nodes(args),
    }


def _connector(args: Any) -> ConnectorConfig | None:
    name, role, options = _transfer(args.kv_transfer_config or {})
    host_bytes = options.pop("cpu_bytes_to_use", None)
    if host_bytes is not None:
        host_bytes = int(checks.number("cpu_bytes_to_use", host_bytes, 1))
    if args.kv_offloading_size:
        host_bytes = int(checks.number("kv_offloading_size", args.kv_offloading_size, 0) * _GIB)
    path = _disk_tier(options.pop("secondary_tiers", None) or [])
    path = args.kv_offloading_disk_path or path
    disk_gib = args.kv_offloading_disk_size
    if disk_gib is not None:
        checks.number("kv_offloading_disk_size", disk_gib, 0, open_low=True)
        if not path:
            checks.refuse("kv_offloading_disk_size", disk_gib, "set with kv_offloading_disk_path")
    if (host_bytes or path) and not args.enable_prefix_caching and name in (None, _OFFLOADING):
        checks.refuse("enable_prefix_caching", False, "on, for the KV cache to be offloaded")
    peers = checks.items("kv_transfer_peers", args.kv_transfer_peers or ())
    if name is None and not (host_bytes or path):
        return None
    config = ConnectorConfig(
        name=name or _OFFLOADING,
        role=role,
        host_bytes=host_bytes,
        disk_path=os.path.abspath(os.path.expanduser(path)) if path else None,
        disk_bytes=int((disk_gib or _DISK_GIB) * _GIB),
        peers=tuple(checks.text("kv_transfer_peers", each).strip() for each in peers),
        options=options,
    )
    CACHE_CONNECTORS.load(config.name).check(config)
    return config


def _transfer(given: Any) -> tuple[str | None, str, dict[str, Any]]:
    """The connector's name, role and options."""
    given = checks.mapping("kv_transfer_config", given)
    for key in given:
        if key not in _IDLE_TRANSFER_KEYS:
            checks.choice("kv_transfer_config's keys", key, _TRANSFER_KEYS)
    name = given.get("kv_connector")
    role = checks.choice("kv_role", given.get("kv_role") or "kv_both", _ROLES)
    options = given.get("kv_connector_extra_config") or {}
    options = dict(checks.mapping("kv_connector_extra_config", options))
    if name != "MultiConnector":
        return None if name is None else checks.text("kv_connector", name), role, options
    # One connector runs, and it does the offloading too.
    parts = [_transfer(each) for each in checks.items("connectors", options.get("connectors"))]
    main = [part for part in parts if part[0] != _OFFLOADING] or parts[:1]
    if len(main) != 1:
        names = [part[0] for part in parts]
        checks.refuse("connectors", names, f"one connector, and at most {_OFFLOADING} besides")
    return main[0][0], main[0][1], {key: x for part in parts for key, x in part[2].items()}


def _disk_tier(tiers: Any) -> str | None:
    match checks.items("secondary_tiers", tiers):
        case []:
            return None
        case [{"type": "fs", "root_dir": str(path)}]:
            return path
    checks.refuse("secondary_tiers", tiers, 'one tier, whose type is "fs", with a root_dir')


def _events(given: Any) -> EventsConfig | None:
    values = {key: value for key, value in (given or {}).items() if value is not None}
    enabled = checks.boolean("enable_kv_cache_events", values.pop("enable_kv_cache_events", False))
    defaults = {each.name: each.default for each in fields(EventsConfig)}
    for key, value in values.items():
        checks.choice("kv_events_config's keys", key, ["enable_kv_cache_events", *defaults])
        if isinstance(defaults[key], int):
            checks.integer(key, value, 0)
        else:
            checks.text(key, value)
    config = EventsConfig(**values)
    if not enabled or config.publisher == "null":
        return None
    EVENT_PUBLISHERS.load(config.publisher)
    return config


def _nodes(args: Any) -> NodesConfig | None:
    checks.integer("node_rank", args.node_rank, 0, args.nnodes - 1)
    if args.nnodes == 1:
        return None
    if (ranks := args.tensor_parallel_size * args.pipeline_parallel_size) % args.nnodes:
        checks.refuse("nnodes", args.nnodes, f"a divisor of the model's {ranks} ranks (-tp by -pp)")
    if args.data_parallel_size > 1:
        expected = "1 with nnodes. Start a server for each replica"
        checks.refuse("data_parallel_size", args.data_parallel_size, expected)
    if args.worker_use_ray or args.distributed_executor_backend == "ray":
        checks.refuse("nnodes", args.nnodes, "1 with Ray, which finds its own machines")
    return NodesConfig(
        nnodes=args.nnodes,
        node_rank=args.node_rank,
        master_addr=args.master_addr.strip("[]"),
        master_port=checks.integer("master_port", args.master_port, 1, 65535),
    )
