"""GBNF, llama.cpp's `::=` notation."""

import re

NAME = r"[\w-]+"


def is_gbnf(text: str) -> bool:
    return re.search(rf"^[ \t]*{NAME}\s*::=", text, re.MULTILINE | re.ASCII) is not None
