"""Finds routes that would never be reached, since an earlier one takes their requests."""

import re
from typing import Any

from fastapi import FastAPI, routing

from vllm.api import PluginError

_PARAMETER = re.compile(r"{\w+(?::(\w+))?}")
# A value for each type of path parameter, which no narrower type matches.
_SAMPLES = {
    "str": "*",
    "path": "*/*",
    "float": "0.5",
    "int": "0",
    "uuid": "ffffffff-ffff-ffff-ffff-ffffffffffff",
}


def check_routes(app: FastAPI) -> None:
    # Later versions of FastAPI keep included routers as a tree, which this function flattens.
    flatten = getattr(routing, "iter_route_contexts", list)
    routes: list[Any] = [route for route in flatten(app.routes) if getattr(route, "endpoint", None)]
    for index, route in enumerate(routes):
        sample = _PARAMETER.sub(lambda match: _SAMPLES.get(match[1], "*"), route.path)
        for earlier in routes[:index]:
            shared = _methods(route) & _methods(earlier)
            if shared and earlier.path_regex.match(sample):
                raise PluginError(
                    f"The route {min(shared)} {route.path} of {_owner(route)} clashes with "
                    f"{earlier.path} of {_owner(earlier)}. Give one another path, or uninstall "
                    "its plugin."
                )


def _methods(route: Any) -> set[str]:
    return getattr(route, "methods", None) or {"WebSocket"}


def _owner(route: Any) -> str:
    return f"{route.endpoint.__module__}:{route.name}"
