"""The flags that other projects' manifests pass, and those of a fleet that can't work."""

import shlex

import pytest

from vllm.cli.main import main
from vllm.exceptions import VLLMValidationError
from vllm_distributed.connectors.peers import Peers

KSERVE = "/mnt/models --served-model-name m publishers/team/models/m --port 8000"
QUIET = "--disable-access-log-for-endpoints=/health,/metrics,/v1/models"
TLS = "--enable-ssl-refresh --ssl-certfile {pem} --ssl-keyfile {pem}"
MACHINES = "--pipeline-parallel-size 2 --nnodes 2 --master-addr 10.0.0.7 --master-port 29500"
NIXL = '{"kv_connector":"NixlConnector", "kv_role":"kv_both"}'
TIERS = (
    '{"kv_connector":"OffloadingConnector","kv_role":"kv_both","kv_connector_extra_config":'
    '{"spec_name":"TieringOffloadingSpec","cpu_bytes_to_use":4294967296,'
    '"secondary_tiers":[{"type":"fs","root_dir":"/mnt/kv"}]}}'
)
BOTH = f'{{"kv_connector":"MultiConnector","kv_connector_extra_config":{{"connectors":[{NIXL},{TIERS}]}}}}'  # noqa: E501
EVENTS = (
    '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5556",'
    '"topic":"kv@10.0.0.7:8000@Qwen/Qwen3-32B"}'
)
MANIFESTS = {
    "KServe": f"{KSERVE} --disable-access-log-for-endpoints /health,/metrics,/ping "
    f"--shutdown-timeout 40 {TLS}",
    "KServe, offloading": f"{KSERVE} --kv-transfer-config '{TIERS}'",
    "KServe, a leader": f"{KSERVE} {MACHINES} --node-rank 0 --disable-uvicorn-access-log {TLS}",
    "KServe, a worker": f"{KSERVE} {MACHINES} --node-rank 1 --headless {TLS}",
    "llm-d": f"Qwen/Qwen3.5-4B {QUIET} --tensor-parallel-size=1 "
    "--otlp-traces-endpoint=http://otel-collector:4317 --collect-detailed-traces=all",
    "llm-d, decode": f"openai/gpt-oss-120b {QUIET} --tensor-parallel-size=4 --block-size=128 "
    f"--kv-transfer-config '{NIXL}' --no-disable-hybrid-kv-cache-manager --port=8200 "
    "--shutdown-timeout=60",
    "llm-d, decode and offloading": f"openai/gpt-oss-120b --kv-transfer-config '{BOTH}'",
    "llm-d, precise routing": f"Qwen/Qwen3-32B {QUIET} --tensor-parallel-size=2 --block-size=64 "
    f"--gpu-memory-utilization=0.95 --kv-events-config '{EVENTS}' --shutdown-timeout=30",
    "production-stack": "facebook/opt-125m --host 0.0.0.0 --port 8000 --no-enable-chunked-prefill "
    "--no-enable-prefix-caching --max-model-len 1024 --dtype bfloat16 --tensor-parallel-size 1 "
    "--max-num-seqs 32 --gpu_memory_utilization 0.9 --enable-lora --max_loras 4",
}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    import trustme

    path = tmp_path_factory.mktemp("tls") / "tls.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return path


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_stock_manifest_passes_a_dry_run(name, pem, capsys):
    words = shlex.split(MANIFESTS[name].replace("{pem}", str(pem)))
    assert main(["serve", *words, "--dry-run"]) == 0, capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--kv-offloading-size -1", "kv_offloading_size"),
        ("--kv-offloading-size 4 --no-enable-prefix-caching", "enable_prefix_caching"),
        ("--kv-offloading-disk-size 4", "kv_offloading_disk_path"),
        ("--kv-transfer-config.kv_connector LMCacheConnectorV1", "LMCacheConnectorV1"),
        ("--kv-transfer-config.kv_conector NixlConnector", "kv_conector"),
        (f"--kv-transfer-config '{NIXL}' --kv-transfer-peers 10.0.0.7/8", "kv_transfer_peers"),
        (f"--kv-transfer-config '{NIXL}' --kv-transfer-peers '*'", "kv_transfer_peers"),
        ("--kv-events-config.endpiont x", "endpiont"),
        ("--nnodes 2", "nnodes"),
        ("--nnodes 2 -tp 2 --node-rank 2", "node_rank"),
        ("--nnodes 2 -tp 2 -dp 2", "data_parallel_size"),
        ("--headless", "--node-rank"),
        ("--enable-ssl-refresh", "--ssl-certfile"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, named, capsys):
    assert main(["serve", "model", *shlex.split(flags), "--dry-run"]) == 1
    assert named in capsys.readouterr().out


def test_peers_are_only_those_listed():
    peers = Peers(["10.1.0.0/16:5600-5607, Prefill-0.svc", "[fd00::/8]:5600", "::1"])
    allowed = [("10.1.9.9", 5607), ("prefill-0.SVC", 1), ("fd00::7", 5600), ("::1", 80)]
    others = [("10.1.9.9", 80), ("10.2.0.1", 5600), ("a.prefill-0.svc", 1), ("fd00::7", 5601)]
    others += [("0xa010909", 5600), ("10.1.9.9.example", 5600), ("localhost", 80), ("", 5600)]
    assert all(peers.allows(*each) for each in allowed)
    assert not any(peers.allows(*each) for each in others)
    assert not Peers([]).allows("127.0.0.1", 5600)
    with pytest.raises(VLLMValidationError, match="kv_transfer_peers"):
        Peers(["10.1.0"])
