"""A YAML file of flags, for `--config`."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import yaml

from vllm.config.guard_flags import is_blank, is_guard


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON does. YAML 1.1 takes it for text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), list("-0123456789")
)


def read_config(parser: argparse.ArgumentParser, path: str) -> argparse.Namespace:
    """The file's values, and defaults. Its keys are flags' names, with `-` or `_`, in any case."""
    try:
        data = Path(path).expanduser().read_bytes()
        # YAML would read the key 0123 as 83, and the name `no` as False. So text comes as typed.
        typed, texts = yaml.load(data, _Loader), yaml.load(data, yaml.BaseLoader)
        tree = yaml.compose(data, yaml.BaseLoader)  # Only this keeps both of two equal keys.
    except Exception as error:  # For a tag such as `!!bool a`, PyYAML raises nearly anything.
        parser.error(f"--config {path} can't be read as YAML: {_cause(error)}")
    if not isinstance(typed, dict | None) or not data.strip():  # As a failed copy leaves it.
        parser.error(f"--config {path} must hold lines of the form `flag: value`")
    typed = typed or {}
    namespace, seen = argparse.ArgumentParser.parse_known_args(parser, [])[0], {"config"}
    for key_node, node in tree.value if typed else ():
        key, flag = key_node.value, _flag(key_node.value)
        place = f"--config {path}, line {key_node.start_mark.line + 1}"
        if (action := parser._option_string_actions.get(flag)) is None:
            parser.error(f"{place} has the key {key!r}, which is no flag")
        if action.dest in seen:
            parser.error(f"{place} sets {flag} a second time")
        seen.add(action.dest)
        try:
            _check_nothing_is_lost(parser, flag, node, typed.get(key))
            if typed.get(key) is None:
                continue
            if action.nargs == "+":  # Not as words, of which one might look like a flag.
                setattr(namespace, action.dest, _texts(texts[key]))
            else:
                words = _words(flag, action, typed[key], texts[key])
                argparse.ArgumentParser.parse_known_args(parser, words, namespace)
        except ValueError as error:
            parser.error(f"{place}: {key} {error}")
    return namespace


def _flag(key: Any) -> str:
    return "--" + str(key).strip().lstrip("-").lower().replace("_", "-")


def _cause(error: Exception) -> str:
    """Without the line's text, which may hold a key."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return " ".join(str(error).split())


def _check_nothing_is_lost(
    parser: argparse.ArgumentParser, flag: str, node: yaml.Node, value: Any
) -> None:
    source, start, end = str(node.start_mark.buffer), node.start_mark.index, node.end_mark.index
    if value is None and re.match(r"[ \t]+#[^\s#]", source[end:]):
        raise ValueError("is empty, since # starts a comment. Put its value in quotes")
    if is_guard(flag) and (value is None or is_blank(value)):
        raise ValueError("is empty. Give it a value, or remove it")
    # JSON flags have keys of their own, and some call one of them host.
    for key in re.findall(r"[\r\n][ \t]*([\w-]+)[ \t]*:", f"\n{source[start:end]}"):
        inner = _flag(key)
        if is_guard(inner) and inner != "--host" and inner in parser._option_string_actions:
            raise ValueError(f"has {key} within its value. Remove that line's indentation")


def _texts(text: Any) -> list[str]:
    items = text if isinstance(text, list) else [text]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("must be text, or a list of it")
    return items


def _words(flag: str, action: argparse.Action, value: Any, text: Any) -> list[str]:
    if action.nargs == 0:
        on = _TRUTH.get(str(text).strip().lower())
        if on is None:
            raise ValueError(f"must be true or false, got {value!r}")
        others = [other for other in action.option_strings if other[:2] == "--" and other != flag]
        return [flag] if on else others[:1]
    if action.metavar == "JSON":
        try:
            return [f"{flag}={value if isinstance(value, str) else json.dumps(value, default=str)}"]
        except (TypeError, ValueError):  # A date as a key, or an alias inside its own value.
            raise ValueError(f"must be what JSON can hold, got {value!r}") from None
    if isinstance(action, argparse._AppendAction):
        return [f"{flag}={item}" for item in _texts(text)]
    if not isinstance(text, str):
        raise ValueError(f"must be a single value, got {value!r}")
    return [f"{flag}={text}"]


_TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True)
_TRUTH |= dict.fromkeys(["false", "no", "off", "0"], False)
