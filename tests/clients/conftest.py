"""Other projects' clients, unmodified. `.ci/clients` runs these."""

import psutil
import pytest

from support.engines import SMOL
from support.servers import Server

QUIET = {  # No client reports its use, or looks for a data set elsewhere.
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "WANDB_MODE": "disabled",
    "NO_PROXY": "127.0.0.1",
}


@pytest.fixture(scope="package", autouse=True)
def _quiet(tmp_path_factory):
    links = [name for name, link in psutil.net_if_stats().items() if link.isup]
    assert links == ["lo"], "Run these with .ci/clients, which leaves them only loopback."
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(scope="package")
def server():
    flags = "--max-model-len 512 --tool-call-parser hermes --enable-tokenizer-info-endpoint"
    with Server(SMOL, *flags.split()) as server:
        yield server.ready()
        assert "Traceback" not in server.log
