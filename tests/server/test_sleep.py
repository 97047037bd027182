from concurrent.futures import ThreadPoolExecutor

from support.servers import COMPLETIONS, wait_for


def test_it_sleeps_once_open_requests_end_and_wakes_as_it_was(server):
    expected = server.complete(temperature=0)["choices"]
    assert server.post("/sleep?level=7").status_code == 400
    assert server.post("/sleep?level=x").status_code == 400
    with ThreadPoolExecutor() as pool:
        with server.open_stream() as lines:
            next(lines)
            sleeping = pool.submit(server.post, "/sleep?level=1")
            wait_for(lambda: server.get("/is_sleeping").json() == {"is_sleeping": True})
            assert next(lines) is not None and not sleeping.done()
        assert sleeping.result().status_code == 200
    for stream in False, True:
        refused = server.post(COMPLETIONS, {"prompt": "a", "stream": stream})
        assert refused.status_code == 503 and "asleep" in refused.json()["error"]["message"]
    assert server.get("/health").status_code == 200
    queries = server.metric("prefix_cache_queries_total")
    assert server.post("/wake_up?tags=weights").status_code == 200
    assert server.get("/is_sleeping").json() == {"is_sleeping": True}
    assert server.complete(temperature=0)["choices"] == expected
    assert server.get("/is_sleeping").json() == {"is_sleeping": False}
    assert server.metric("prefix_cache_queries_total") > queries
