"""Loading a Transformers tokenizer."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.config import ModelConfig
from vllm.config.formats import detect_format, installed_formats, named_format
from vllm.config.hub import ModelFiles
from vllm.config.single_file import SingleFile
from vllm.exceptions import CheckpointError

# Transformers does without these, and without a vocabulary's other files, if the hub fails.
_OPTIONAL_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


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
    named_format("tokenizer_mode", mode := tokenizer_mode or "auto")
    name = os.fspath(tokenizer_name)
    revision = kwargs.pop("tokenizer_revision", revision)
    options = {"cache_dir": download_dir, "truncation_side": "left", **kwargs}
    options["trust_remote_code"] = bool(trust_remote_code)
    files = ModelFiles(name, revision, options["cache_dir"], options.get("token"))
    if single := SingleFile.find(files):
        files = ModelFiles(name := single.unpack(tokenizer=True))
    advice = "Name another with `tokenizer`, or use token ids only, with `skip_tokenizer_init`."
    try:
        with _tiktoken_uncached():
            tokenizer = _read(files, mode, options)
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


def _read(files: ModelFiles, mode: str, options: dict[str, Any]) -> Any:
    by_transformers = options.get("local_files_only") or options.get("subfolder")
    if mode == "auto" and not by_transformers and not files.find("tokenizer.json"):
        mode = detect_format(files.names(), "tokenizer_file") or mode
    if kind := named_format("tokenizer_mode", mode):
        tokenizer = kind(files).load_tokenizer()
        tokenizer.truncation_side = options["truncation_side"]
        return tokenizer
    for each in installed_formats().values():
        options = {**each.auto_tokenizer_options, **options}
    return _read_whole(files, options)


def _read_whole(files: ModelFiles, options: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    read = partial(AutoTokenizer.from_pretrained, files.name, revision=files.revision, **options)
    if os.path.isdir(files.name) or options.get("local_files_only") or options.get("subfolder"):
        return read()
    try:
        tokenizer = read()
    except OSError:  # As for a gated model with no token, which may be cached all the same.
        files.find("tokenizer_config.json")
        tokenizer = read(local_files_only=True)
    wanted = [*_OPTIONAL_FILES, *tokenizer.vocab_files_names.values()]
    if tokenizer.chat_template:
        wanted += files.names("additional_chat_templates")
    return read(local_files_only=True) if files.fetch_missed(wanted) else tokenizer


@contextmanager
def _tiktoken_uncached() -> Iterator[None]:
    """It keeps a file's copy under its path, and would give that for any later file there."""
    usual = os.environ.get(name := "TIKTOKEN_CACHE_DIR")
    os.environ[name] = usual or ""  # A folder of the user's may hold what can't be downloaded.
    try:
        yield
    finally:
        if usual is None:
            os.environ.pop(name, None)


def load_tokenizer(config: ModelConfig) -> Any:
    """The engine's tokenizer, or None with `skip_tokenizer_init`."""
    if config.tokenizer is None:
        return None
    known = {"config": config.hf_config} if config.tokenizer == config.model else {}
    tokenizer = get_tokenizer(
        config.tokenizer,
        tokenizer_mode=config.tokenizer_mode,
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
