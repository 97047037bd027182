"""Reasoning in the opaque fields that clients send back: `signature` and `encrypted_content`.

Some clients keep a turn's reasoning only by these. It is encoded and not encrypted, since whoever
made the request could have asked to read it.
"""

import base64

_PREFIX = "vllm:"


def pack(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unpack(token: object) -> str:
    """Empty if another server made it."""
    if not isinstance(token, str) or not token.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(token.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
