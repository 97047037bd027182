"""`vllm serve --headless`: one of a model's other machines, which runs ranks and no server."""

import signal
import sys

from vllm.api import EXECUTORS, EngineArgs
from vllm_serve.options import ServerOptions
from vllm_serve.preflight import check_headless


def follow(engine_args: EngineArgs, options: ServerOptions) -> int:
    check_headless(engine_args, options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    config = engine_args.create_engine_config(serving=True)
    EXECUTORS.load(config.device_config.executor).follow(config)
    return 0
