"""The same as `vllm run-batch`."""

import sys

from vllm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run-batch", *sys.argv[1:]]))
