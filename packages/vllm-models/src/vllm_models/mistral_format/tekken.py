"""tekken.json as a Transformers tokenizer."""

import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vllm.api import CheckpointError, ModelFiles

logger = logging.getLogger(__name__)

# In the order of their ids. Files up to version 7 may leave them out.
_UNLISTED_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def tekken_tokenizer(tekken: dict[str, Any], chat_template: Any) -> Any:
    """With no `chat_template`, Transformers has mistral-common write one, if that is installed."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    match tekken:
        case {"config": {"pattern": str()}, "vocab": list(), "special_tokens": list()}:
            pass
        case {"config": {"pattern": str(), "version": "v1" | "v2" | "v3" | "v7"}, "vocab": list()}:
            tekken["special_tokens"] = [
                {"rank": rank, "token_str": token, "is_control": True}
                for rank, token in enumerate(_UNLISTED_SPECIAL_TOKENS.split())
            ]
        case _:
            raise CheckpointError(
                "tekken.json must have a config with a pattern, a vocab and, after version 7, "
                "special_tokens. Download it again."
            )
    with TemporaryDirectory() as folder:  # The converter takes only a path.
        path = Path(folder, "tekken.json")
        path.write_text(json.dumps(tekken))
        tokenizer = convert_tekken_tokenizer(str(path), chat_template)
    tokenizer.add_bos_token = True  # The models need it, and the converter leaves it out.
    if not tokenizer.chat_template:
        logger.warning(
            "No chat template comes with tekken.json. For chat, give one, or install "
            "mistral-common, which writes the one for this tokenizer."
        )
    return tokenizer


def find_chat_template(files: ModelFiles) -> str | dict[str, str] | None:
    if path := files.find("chat_template.jinja"):
        return path.read_text(encoding="utf-8-sig")
    for name in "chat_template.json", "tokenizer_config.json":
        if template := (files.read_json(name) or {}).get("chat_template"):
            return template
    return None
