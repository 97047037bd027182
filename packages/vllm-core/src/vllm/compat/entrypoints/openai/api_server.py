"""The same as `vllm serve`."""

import sys

from vllm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
