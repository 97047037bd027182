"""The same as `vllm serve`."""

import sys

from vllm.cli.main import main
from vllm.compat.names import unbuilt

build_app, init_app_state = unbuilt("build_app"), unbuilt("init_app_state")

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
