"""Which servers a request may have this one dial."""

import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress

from vllm.api import checks

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_WITH_PORTS = re.compile(r"(?:\[(.+)\]|([^:]+))(?::(\d{1,5})(?:-(\d{1,5}))?)?")
_HOST_NAME = re.compile(r"(?![\d.]+$)[a-z0-9_]([a-z0-9_.-]*[a-z0-9])?")


class Peers:
    """A name is allowed only if it is listed, so no request has one looked up of its choosing."""

    def __init__(self, entries: Iterable[str]) -> None:
        words = (word for entry in entries for word in entry.replace(",", " ").split())
        self._allowed = list(map(_parse, words))

    def are_local(self) -> bool:
        peers = (peer for peer, _ in self._allowed)
        return all(x == "localhost" if isinstance(x, str) else x.is_loopback for x in peers)

    def allows(self, host: str, port: int) -> bool:
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            address = None
        for peer, ports in self._allowed:
            if isinstance(peer, str):
                matches = peer == host.lower()
            else:
                matches = address is not None and address in peer
            if matches and port in ports:
                return True
        return False


def _parse(word: str) -> tuple[_Network | str, range]:
    host, ports = word.lower(), range(1, 2**16)
    if parts := _WITH_PORTS.fullmatch(host):
        host = parts[1] or parts[2]
        if parts[3]:
            ports = range(int(parts[3]), int(parts[4] or parts[3]) + 1)
    with suppress(ValueError):
        return ipaddress.ip_network(host), ports
    if not _HOST_NAME.fullmatch(host):
        expected = "hosts or networks, such as prefill-0, 10.0.0.0/16 or 10.0.0.7:5600-5607"
        checks.refuse("kv_transfer_peers", word, expected)
    return host, ports
