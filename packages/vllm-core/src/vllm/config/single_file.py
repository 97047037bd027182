"""Models that are one file, or numbered parts of one. Its suffix names its load format."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vllm.config.hub import ModelFiles
from vllm.exceptions import CheckpointError
from vllm.plugins.kinds import WEIGHT_LOADERS

_PART = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.\w+$)")
_TAGGED = re.compile(r"(.+):([\w.-]+)")
_DOWNLOADS = 4  # At a time.
_NAMES_SHOWN = 40


class SingleFile(NamedTuple):
    path: Path  # Of the first part.
    load_format: str

    @classmethod
    def find(cls, model: ModelFiles) -> "SingleFile | None":
        """`model` may name a file here, one on the hub as `owner/name/file`, or one of a folder's
        or a hub model's by a tag in its name, as `owner/name:Q4_K_M`."""
        path = Path(model.name)
        if path.is_dir():
            return None
        if _load_format(path.name) not in WEIGHT_LOADERS:
            if path.exists() or not (tagged := _TAGGED.fullmatch(model.name)):
                return None
            owner = replace(model, name=tagged[1])
            return cls._with_parts(owner, _tagged_file(owner, tagged[2]))
        found = None
        if path.is_file():
            found = cls._with_parts(ModelFiles(str(path.parent)), path.name)
        elif len(path.parts) > 2 and not model.name.startswith(("/", ".")):
            owner, name = replace(model, name="/".join(path.parts[:2])), "/".join(path.parts[2:])
            found = cls._with_parts(owner, name) if owner.find(name) else None
        if found:
            return found
        raise CheckpointError(
            f"There is no file {model.name!r}. Check the path; one on the hub looks like "
            f"'owner/name/file{path.suffix}'."
        )

    @classmethod
    def _with_parts(cls, owner: ModelFiles, name: str) -> "SingleFile":
        names = [name]
        if numbered := _PART.search(name):
            names = [_part_name(name, number + 1) for number in range(int(numbered[1]))]
        paths: list[Path] = []
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            for part, path in zip(names, pool.map(owner.find, names), strict=True):
                if path is None:
                    pool.shutdown(cancel_futures=True)
                    raise CheckpointError(
                        f"{owner.name!r} lacks {part}, which is part {len(paths) + 1} of "
                        f"{len(names)}. All of a model's parts must be in one folder."
                    )
                paths.append(path)
        return cls(paths[0], _load_format(name))

    def unpack(self, tokenizer: bool) -> str:
        return str(WEIGHT_LOADERS.load(self.load_format).unpack(self.path, tokenizer))


def _load_format(name: str) -> str:
    return Path(name).suffix[1:].lower()


def _part_name(name: str, number: int) -> str:
    return _PART.sub(rf"-{number:05}-of-\1", name)


def _is_model(name: str) -> bool:
    """A loader may have `companions`: a pattern for its format's files that aren't models."""
    base = Path(name).name.lower()
    if base.startswith(".") or (load_format := _load_format(base)) not in WEIGHT_LOADERS:
        return False
    companions = getattr(WEIGHT_LOADERS.load(load_format), "companions", None)
    return not (companions and re.search(companions, base))


def _tagged_file(owner: ModelFiles, tag: str) -> str:
    """Beside `m-Q4_K_M`, a file such as `m-UD-Q4_K_M` needs the longer tag."""
    if not (names := owner.all_names()):
        owner.find("config.json")  # If it is the hub or the path that failed, this says how.
    models = sorted({_part_name(name, 1) for name in names if _is_model(name)})
    pattern = re.compile(rf"(|.*?[-._]){re.escape(tag)}([-.].*)?", re.IGNORECASE)
    matches = {name: pattern.fullmatch(Path(_PART.sub("", name)).stem) for name in models}
    around = {name: (match[1], match[2] or "") for name, match in matches.items() if match}
    plainest = [
        name
        for name, (before, after) in around.items()
        if all(x.startswith(before) and y.endswith(after) for x, y in around.values())
    ]
    if len(plainest) == 1:
        return plainest[0]
    listed = ", ".join(list(around or models)[:_NAMES_SHOWN]) or "none"
    raise CheckpointError(
        f"{owner.name!r} has {'several files' if around else 'no file'} with the tag {tag!r}. Its "
        f"choices are: {listed}. Pass one's tag, or its whole name as '{owner.name}/FILE'."
    )
