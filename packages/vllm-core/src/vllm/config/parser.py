"""An argument parser with the habits that vLLM's users rely on."""

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Iterable
from typing import Any, NoReturn


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes `_` for `-` in a flag's name, and `--flag.key value` for a key of a JSON flag.

    If it has a `--config` flag, that names a YAML file whose values the command line overrides.
    With `--dry-run`, unknown words are left in `unrecognized`. `--help=WORD` searches the flags.
    """

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        result, unknown = self.parse_known_args(args, namespace)
        if getattr(result, "dry_run", False):
            result.unrecognized = unknown
        elif unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return result

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = iter(sys.argv[1:] if args is None else args)
        plain: list[str] = []
        rest: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        for word in words:
            if self._is_flag_and_value(word, after=plain[-1] if plain else ""):
                word = "=".join(word.split(maxsplit=1))
            if word == "--":
                rest = [word, *words]
            elif word.startswith("--help=") and self.add_help:
                self._search_help(word.removeprefix("--help="))
            elif match := re.fullmatch(r"(--[\w-]+)(?:\.([\w.-]+))?(=.*)?", word, re.DOTALL):
                flag, keys, value = match.groups("")
                if flag not in self._option_string_actions:
                    flag = flag.replace("_", "-")
                if not keys:
                    plain.append(flag + value)
                elif text := value[1:] or next(words, None):
                    self._set(objects.setdefault(flag, {}), keys.split("."), text)
                else:
                    self.error(f"argument {word}: expected a value")
            else:
                plain.append(word)
        plain += [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]
        result = super().parse_known_args(plain + rest, namespace)
        if "--config" in self._option_string_actions and result[0].config is not None:
            from vllm.config.file import read_config

            if not result[0].config:
                self.error("--config is empty. Name a file, or remove it")
            if sum(word.partition("=")[0] == "--config" for word in plain) > 1:
                self.error("--config is given twice. Put the flags in one file")
            result = super().parse_known_args(plain + rest, read_config(self, result[0].config))
        return result

    def _is_flag_and_value(self, word: str, after: str) -> bool:
        """As in a list of arguments that has "--seed 1" as one item, where no value is due."""
        flag, *value = word.split(maxsplit=1) or [""]
        action, before = map(self._option_string_actions.get, (flag.replace("_", "-"), after))
        return bool(value and action and action.nargs is None and (not before or before.nargs == 0))

    def _search_help(self, word: str) -> NoReturn:
        wanted = "" if word.lower() == "all" else word.lower().replace("_", "-")
        formatter, found = self._get_formatter(), False
        for group in self._action_groups:
            matches = [
                action
                for action in group._group_actions
                if action.help != argparse.SUPPRESS
                and wanted in f"{action.option_strings} {action.help}".lower().replace("_", "-")
            ]
            formatter.start_section(group.title)
            formatter.add_arguments(matches)
            formatter.end_section()
            found |= bool(matches)
        print(formatter.format_help() if found else f"No flag mentions {word!r}.\n", end="")
        self.exit(0 if found else 1)

    def _set(self, target: dict[str, Any], keys: list[str], value: Any) -> None:
        for key in keys[:-1]:
            target = target.setdefault(key, {})
            if not isinstance(target, dict):
                self.error(f"the key {key!r} is given both a value and keys of its own")
        with contextlib.suppress(ValueError, RecursionError):  # What isn't JSON is a string.
            value = json.loads(value)
        target[keys[-1]] = value

    def _get_option_tuples(self, option_string: str) -> Any:
        # A prefix means a flag that --help shows, if there is one.
        found = super()._get_option_tuples(option_string)
        return [match for match in found if match[0].help != argparse.SUPPRESS] or found
