"""Small things that upstream's users import, and that nothing here needs."""

import uuid


def random_uuid() -> str:
    return uuid.uuid4().hex


def nothing_to_destroy(*args: object, **kwargs: object) -> None:
    """An engine keeps no global state. `LLM.close()`, or dropping the `LLM`, frees its memory."""
