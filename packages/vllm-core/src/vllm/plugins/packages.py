"""Which of our packages brings what, so that an error can name the one to install."""

import importlib
from importlib.util import find_spec
from types import ModuleType

from vllm.exceptions import MissingPackageError

# For each kind of plugin, the names that each package claims. Of parsers, only the commonest.
PROVIDERS: dict[str, dict[str, tuple[str, ...]]] = {
    "commands": {
        "vllm-serve": ("serve", "run-batch"),
        "vllm-tools": (
            "bench.latency",
            "bench.serve",
            "bench.throughput",
            "bench.tune",
            "chat",
            "complete",
            "plan",
            "plugins.new",
        ),
    },
    "executors": {"vllm-distributed": ("external_launcher", "mp", "ray")},
    "grammar_backends": {"vllm-structured": ("guidance", "llguidance", "lm-format-enforcer")},
    "grammar_compilers": {"vllm-structured": ("default",)},
    "reasoning_parsers": {"vllm-structured": ("deepseek_r1", "qwen3")},
    "tool_parsers": {
        "vllm-structured": (
            "hermes",
            "llama3_json",
            "llama4_json",
            "llama4_pythonic",
            "mistral",
            "pythonic",
        ),
    },
}


def provider(kind: str, name: str) -> str | None:
    packages = PROVIDERS.get(kind, {}).items()
    return next((package for package, names in packages if name in names), None)


def import_home(module: str, name: str) -> ModuleType:
    """Imports the module that defines the public name `name`, which another package may hold."""
    root = module.partition(".")[0]
    if find_spec(root) is None:
        raise MissingPackageError(f"{name} needs the package {root.replace('_', '-')}. Install it.")
    return importlib.import_module(module)
