"""A route that another would hide stops the server, with an error that names both."""

import pytest
from fastapi import APIRouter, FastAPI

from vllm.api import PluginError
from vllm_serve.http.clashes import check_routes


def app_with(first, second):
    app = FastAPI()
    for name, route in ("first", first), ("second", second):
        method, path = route.split()
        inner, outer = APIRouter(), APIRouter()
        getattr(inner, method)(path, name=name)(lambda: None)
        outer.include_router(inner, prefix="/v1")
        app.include_router(outer)
    return app


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("post /a", "post /a"),
        ("websocket /a", "websocket /a"),
        ("get /a/{x}", "get /a/{y}"),
        ("get /a/{x:int}", "get /a/{y:int}"),
        ("get /a/{x}", "get /a/mine"),
        ("get /a/{x:path}", "get /a/{y}/more"),
    ],
)
def test_a_clash(first, second):
    paths = [route.split()[1] for route in (first, second)]
    with pytest.raises(PluginError) as caught:
        check_routes(app_with(first, second))
    expected = f"/v1{paths[1]} of {__name__}:second clashes with /v1{paths[0]} of {__name__}:first"
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("post /a", "get /a"),
        ("get /a", "websocket /a"),
        ("get /a/mine", "get /a/{x}"),
        ("get /a/{x:int}", "get /a/{x}"),
        ("get /a/{x}", "get /a/{x:path}"),
    ],
)
def test_routes_that_can_both_be_reached(first, second):
    check_routes(app_with(first, second))
