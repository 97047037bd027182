"""Loading a Transformers tokenizer."""

import json
import os
from dataclasses import replace
from typing import Any

from vllm import checks
from vllm.config import ModelConfig
from vllm.config.hub import ModelFiles
from vllm.config.single_file import SingleFile
from vllm.exceptions import CheckpointError


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    tokenizer_mode: str | None = "auto",
    trust_remote_code: bool | None = False,
    revision: str | None = None,
    download_dir: str | None = None,
    **kwargs: Any,
) -> Any:
    """The tokenizer in a folder or on the hub. Other keywords go to Transformers."""
    from transformers import AutoTokenizer

    checks.choice("tokenizer_mode", tokenizer_mode or "auto", ("auto", "hf", "slow"))
    name = os.fspath(tokenizer_name)
    revision = kwargs.pop("tokenizer_revision", revision)
    if single := SingleFile.find(ModelFiles(name, revision, download_dir, kwargs.get("token"))):
        name = single.unpack(tokenizer=True)
    advice = "Name another with `tokenizer`, or use token ids only, with `skip_tokenizer_init`."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name,
            trust_remote_code=bool(trust_remote_code),
            revision=revision,
            **{"cache_dir": download_dir, "truncation_side": "left", **kwargs},
        )
        tokenizer.encode("a", verbose=False)  # Some settings are first read here.
    except Exception as error:  # The Rust parser raises plain `Exception`.
        cause = " ".join(str(error).split())
        if isinstance(error, json.JSONDecodeError):
            cause = f"tokenizer_config.json, or another of its files, is not plain JSON: {cause}"
        raise CheckpointError(
            f"The tokenizer of {name!r} failed to load. {advice} The cause: {cause}"
        ) from error
    # With no files to read, Transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise CheckpointError(f"{name!r} has no tokenizer files. {advice}")
    return tokenizer


def load_tokenizer(config: ModelConfig) -> Any:
    """The engine's tokenizer, or None with `skip_tokenizer_init`."""
    if config.tokenizer is None:
        return None
    known = {"config": config.hf_config} if config.tokenizer == config.model else {}
    tokenizer = get_tokenizer(
        config.tokenizer,
        trust_remote_code=config.trust_remote_code,
        revision=config.tokenizer_revision,
        download_dir=config.download_dir,
        token=config.hf_token,
        **known,
    )
    if getattr(config.hf_config, "vision_config", None) and not tokenizer.chat_template:
        # Older checkpoints keep it with the processor's files.
        files = replace(config.files, name=config.tokenizer, revision=config.tokenizer_revision)
        tokenizer.chat_template = (files.read_json("chat_template.json") or {}).get("chat_template")
    return tokenizer
