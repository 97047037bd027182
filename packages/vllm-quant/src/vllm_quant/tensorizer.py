"""CoreWeave's tensorizer format: a loader, and a command that writes it."""

import argparse
import shutil
import sys
from collections.abc import Callable
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from types import ModuleType

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vllm.api import CheckpointError, ModelFiles, PluginError, Slots, WeightLoader

_FILE = "model.tensors"
_SMALL_FILES = "*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt"
# The format lacks these types, so they are stored as bytes, under a longer name.
_AS_BYTES = {":e4m3": torch.float8_e4m3fn}


class TensorizerLoader(WeightLoader):
    def catalog(self) -> dict[str, Tensor]:
        return {name: tensor.to("meta") for name, tensor in self._tensors.items()}

    def peek(self, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._tensors.items() if wanted(name)}

    def fill(self, slots: Slots) -> None:
        tensors = self._tensors
        for name, target in slots.match((k, each.shape) for k, each in tensors.items()).items():
            target.copy_(tensors.pop(name))

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        config, library = self.config, _library()
        extra = dict(config.model_loader_extra_config)
        where = extra.pop("tensorizer_uri", None)
        if extra:
            raise CheckpointError(
                f"model_loader_extra_config has {', '.join(map(str, extra))}, and "
                "load_format='tensorizer' takes only tensorizer_uri."
            )
        where = where or config.files.find(_FILE)
        if not where:
            raise CheckpointError(
                f"{config.model!r} has no {_FILE}. Write one with `vllm-tensorize`, or name it in "
                "model_loader_extra_config as tensorizer_uri."
            )
        try:
            with library.TensorDeserializer(str(where), device="cpu", verify_hash=True) as reader:
                tensors = {name: reader[name].detach() for name in reader}
        except Exception as error:  # A damaged file raises many kinds.
            raise CheckpointError(
                f"{where} can't be read by tensorizer. It may be cut short or damaged: write it "
                f"again. The cause: {type(error).__name__}: {error}"
            ) from error
        for ending, dtype in _AS_BYTES.items():
            for name in [name for name in tensors if name.endswith(ending)]:
                tensors[name.removesuffix(ending)] = tensors.pop(name).view(dtype)
        return tensors


def tensorize(model: str, output: Path, revision: str | None = None) -> None:
    """Copy a model to the new folder `output`, with its safetensors as one tensorizer file."""
    library, source = _library(), ModelFiles(str(Path(model).expanduser()), revision)
    source.find("config.json")  # Explains a wrong name.
    names = source.names() + source.names("additional_chat_templates")

    def matching(*patterns: str) -> dict[str, Path]:
        wanted = (name for name in names if any(fnmatch(name, each) for each in patterns))
        return {name: path for name in wanted if (path := source.find(name))}

    files = matching("model*.safetensors") or matching("*_model-*.safetensors")
    if not files:
        raise CheckpointError(f"{model!r} has no model.safetensors, and no shards of it.")
    small_files = matching(*_SMALL_FILES)
    tensors: dict[str, Tensor] = {}
    for file in files.values():
        if repeated := tensors.keys() & (stored := load_file(file)).keys():
            raise CheckpointError(f"{model!r} holds {min(repeated)} twice. Remove the stale file.")
        tensors |= stored
    for ending, dtype in _AS_BYTES.items():
        for name in [name for name, tensor in tensors.items() if tensor.dtype == dtype]:
            tensors[name + ending] = tensors.pop(name).view(torch.uint8)
    output.mkdir(parents=True)
    for name, file in small_files.items():
        if not name.endswith(".index.json"):
            (output / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, output / name)
    writer = library.TensorSerializer(output / _FILE)
    writer.write_state_dict(tensors)
    writer.close()


def _library() -> ModuleType:
    try:
        import tensorizer
    except ImportError as error:
        message = "This needs the extra 'tensorizer' of vllm-quant, which isn't installed."
        raise PluginError(message) from error
    return tensorizer


def main() -> None:
    parser = argparse.ArgumentParser("vllm-tensorize", description=tensorize.__doc__)
    parser.add_argument("model", help="A hub name or a folder.")
    parser.add_argument("output", type=Path, help="A folder that doesn't exist yet.")
    parser.add_argument("--revision", help="A branch, tag or commit on the hub.")
    arguments = parser.parse_args()
    try:
        tensorize(**vars(arguments))
    except (CheckpointError, PluginError, SafetensorError, OSError) as error:
        sys.exit(f"vllm-tensorize: {error}")
    print(f"Wrote {arguments.output}. Load it with --load-format tensorizer.")
