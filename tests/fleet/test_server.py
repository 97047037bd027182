"""One server as a cluster runs it: on two machines, behind TLS that is renewed, and traced."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import grpc
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from support.checkpoints import checkpoint, random_prompts
from support.engines import greedy, start
from support.servers import COMPLETIONS, Server, has_ended, wait_for

pytestmark = pytest.mark.thorough


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for resource in request.resource_spans:
            self.spans += (span for scope in resource.scope_spans for span in scope.spans)
        return messages.ExportTraceServiceResponse()


def issue(authority, path):
    """In place of the old file, as Kubernetes does it."""
    new = path.with_suffix(".new")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(new)
    new.replace(path)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, authority, collector = tmp_path_factory.mktemp("fleet"), trustme.CA(), Collector()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issue(authority, pem := folder / "tls.pem")
    receiver = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, receiver)
    endpoint = f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"
    receiver.start()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [
        checkpoint(),
        *f"-tp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {port}".split(),
    ]
    flags += ["--block-size", "16", "--max-model-len", "128", "--num-gpu-blocks-override", "8"]
    flags += ["--kv-offloading-size", 0.01, "--otlp-traces-endpoint", endpoint]
    flags += ["--enable-ssl-refresh", "--ssl-certfile", pem]
    flags += ["--disable-access-log-for-endpoints", "/health, /metrics"]
    with (
        Server(*flags, "--node-rank", 1, "--headless") as worker,
        Server(
            *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "50", "no_grpc_proxy": "127.0.0.1"}
        ) as leader,
    ):
        leader.http.verify = str(folder / "ca.pem")
        yield SimpleNamespace(leader=leader.ready(), worker=worker, pem=pem, collector=collector)
    receiver.stop(0)


def test_two_machines_answer_as_one_device_and_both_offload(fleet):
    prompts = random_prompts(100, 110) * 2
    with start() as llm:
        expected = [x.outputs[0].token_ids for x in llm.generate(prompts, greedy(10))]
    asked = {"max_tokens": 10, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}
    found = [fleet.leader.complete(prompt, **asked)["choices"][0] for prompt in prompts]
    assert [choice["token_ids"] for choice in found] == expected
    sources = {
        source: fleet.leader.metric("prompt_tokens_by_source_total", source=source)
        for source in ("local_compute", "local_cache_hit", "external_kv_transfer")
    }
    assert sources["external_kv_transfer"] >= 160
    assert sum(sources.values()) == fleet.leader.metric("prompt_tokens_total")
    assert fleet.leader.metric("kv_offload_load_bytes_total") > 0
    choice = {"choice": ["yes", "no"]}
    assert fleet.leader.complete(structured_outputs=choice)["choices"][0]["text"] in ("yes", "no")


def test_a_span_continues_its_callers_trace(fleet):
    trace, parent = "ab" * 16, "cd" * 8
    body = {"prompt": "a secret", "max_tokens": 3, "ignore_eos": True, "temperature": 0.5}
    fleet.leader.post(
        COMPLETIONS, body, {"traceparent": f"00-{'ef' * 16}-{parent}-00"}
    )  # Unsampled.
    assert fleet.leader.post(COMPLETIONS, body, {"traceparent": "nonsense"}).ok
    reply = fleet.leader.post(COMPLETIONS, body, {"traceparent": f"00-{trace}-{parent}-01"}).json()
    spans = fleet.collector.spans
    (span,) = wait_for(lambda: [each for each in spans if each.trace_id.hex() == trace])
    assert (span.name, span.parent_span_id.hex()) == ("llm_request", parent)
    values = {each.key: each.value for each in span.attributes}
    assert values["gen_ai.request.id"].string_value.startswith(reply["id"])
    assert values["gen_ai.usage.completion_tokens"].int_value == 3
    assert values["gen_ai.request.temperature"].double_value == 0.5
    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert values["gen_ai.latency.e2e"].double_value == pytest.approx(seconds, abs=1e-3)
    assert "secret" not in str(span)
    assert not any(each.trace_id.hex() == "ef" * 16 for each in spans)


def test_http_metrics_and_the_access_log(fleet):
    server = fleet.leader
    for path in "/health", "/metrics?x=1", "/v1/models/one", "/v1/models/two", "/nowhere":
        server.get(path)
    sent = server.post("/detokenize", {"tokens": [5, 6]})
    samples = {
        (x.name, *map(x.labels.get, ["handler", "status"])): x.value for x in server.samples()
    }
    assert samples["http_requests_total", "/v1/models/{model:path}", "4xx"] == 2
    assert samples["http_requests_total", "none", "4xx"] == 1
    assert samples["http_request_size_bytes_sum", "/detokenize", None] == len(sent.request.body)
    assert samples["http_response_size_bytes_sum", "/detokenize", None] == len(sent.content)
    assert samples["http_request_duration_seconds_count", "/detokenize", None] == 1
    assert not {"/health", "/metrics"} & {handler for _, handler, _ in samples}
    assert "GET /nowhere" in server.log
    assert "GET /health" not in server.log
    assert "GET /metrics" not in server.log


def test_a_renewed_certificate_is_taken_up_and_a_broken_one_is_not(fleet):
    def connects(context):
        address = "127.0.0.1", int(fleet.leader.url.rpartition(":")[2])
        with suppress(ssl.SSLError), socket.create_connection(address) as plain:
            return context.wrap_socket(plain, server_hostname="127.0.0.1").close() is None

    old, new = (
        ssl.create_default_context(cafile=fleet.leader.http.verify),
        ssl.create_default_context(),
    )
    (authority := trustme.CA()).configure_trust(new)
    authority.issue_cert("127.0.0.1").cert_chain_pems[0].write_to_path(fleet.pem)  # With no key.
    wait_for(lambda: "Keeping the TLS certificate" in fleet.leader.log)
    assert connects(old)
    issue(authority, fleet.pem)
    wait_for(lambda: connects(new))


def test_the_loss_of_a_machine_ends_the_other(fleet):
    processes = [*fleet.leader.children(), *fleet.worker.children()]
    fleet.worker.process.kill()
    assert fleet.leader.process.wait(60) == 1
    assert "The machine of rank 1 has stopped" in fleet.leader.log
    wait_for(lambda: all(map(has_ended, processes)))


def test_machines_whose_flags_differ_both_say_so():
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [checkpoint(), "-tp", 2, "--nnodes", 2, "--master-port", free.getsockname()[1]]
    with Server(*flags) as leader, Server(*flags, "-r", 1, "--max-model-len", 64) as worker:
        for server in leader, worker:
            assert server.process.wait(300)
            assert "max_model_len is 512 or 64" in server.log
            assert "Traceback" not in server.log
