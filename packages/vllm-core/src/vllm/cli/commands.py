"""The commands that core brings."""

from vllm.plugins.commands import Command

GENERATE = Command("vllm.cli.generate", "Answer one prompt.")
PLUGINS = Command("vllm.cli.plugins", "List plugins, and the kernels that a model gets.")
COLLECT_ENV = Command("vllm.cli.collect_env", "Describe this installation, for a bug report.")
