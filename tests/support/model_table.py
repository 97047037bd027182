"""Run as a program: rewrites the table in docs/models.md from the model registry."""

import importlib
import json
import re
from collections import defaultdict
from pathlib import Path

import transformers

import vllm_models
from support import frontier, papers
from support.checkpoints import FAMILIES, checkpoint
from vllm import ModelRegistry
from vllm.plugins.kinds import MODELS

ROOT = Path(__file__).parents[2]
SOURCES = Path(vllm_models.__file__).parents[1]
DOC = ROOT / "docs" / "models.md"


def oracles():
    """What each class is held to, by the rows of `FAMILIES`."""
    found = defaultdict(dict)
    for family, (model_type, _) in FAMILIES.items():
        folder = Path(checkpoint(family))
        values = json.loads((folder / "config.json").read_text())
        (architecture,) = values["architectures"]
        twin = folder / "twin" if (folder / "twin").is_dir() else folder
        config = transformers.AutoConfig.from_pretrained(twin)
        if papers.attention_of(config):
            oracle = "the paper's attention"
        elif config.architectures != [architecture]:
            oracle = f"Transformers' `{model_type}`, rearranged"
        else:
            oracle = "Transformers"
        if architecture in MODELS:  # Its class may hand a checkpoint on to another.
            (architecture,) = MODELS.load(architecture).translate_config(values)["architectures"]
            found[MODELS.claim(architecture).target][oracle] = None
    for family in frontier.FRONTIER:
        values = json.loads(Path(frontier.checkpoint(family), "config.json").read_text())
        found[MODELS.claim(values["architectures"][0]).target]["Transformers"] = None
    return found


def table():
    classes, checked = defaultdict(list), oracles()
    for architecture in ModelRegistry.get_supported_archs():
        claim = MODELS.claim(architecture)
        kind = MODELS.load(architecture) if claim.package == "vllm-models" else None
        if kind and not kind.is_encoder and not getattr(kind, "transcriber_class", None):
            classes[claim.target].append(f"`{architecture}`")
    rows = ["| Family | `architectures` in config.json | Checked against |", "|---|---|---|"]
    for target, architectures in sorted(classes.items()):
        assert checked[target], f"{target} needs a row in FAMILIES."
        module, name = target.split(":")
        path = Path(importlib.import_module(module).__file__).relative_to(SOURCES).as_posix()
        link = f"[{name}](../packages/vllm-models/src/{path})"
        rows.append(f"| {link} | {', '.join(architectures)} | {'; '.join(checked[target])} |")
    return "\n".join(rows) + "\n"


def current_doc():
    return re.sub(r"^\| Family .*\n(\|.*\n)*", table(), DOC.read_text(), count=1, flags=re.M)


if __name__ == "__main__":
    DOC.write_text(current_doc())
