"""`vllm serve`, with the older demo server's POST /generate too."""

import sys

from vllm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", "--enable-generate-route", *sys.argv[1:]]))
