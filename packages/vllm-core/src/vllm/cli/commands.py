"""The commands that core brings."""

from vllm.plugins.commands import Command

GENERATE = Command("vllm.cli.generate", "Answer one prompt.")
PLUGINS = Command("vllm.cli.plugins", "List plugins, and the kernels that a model gets.")
COLLECT_ENV = Command("vllm.cli.collect_env", "Describe this installation, for a bug report.")
CHAT = Command("vllm.cli.chat", "Talk to a running server.")
COMPLETE = Command("vllm.cli.complete", "Have a running server continue text.")
PLAN = Command("vllm.cli.plan", "Say whether a model fits, what it holds, and its speed limit.")
BENCH_LATENCY = Command("vllm.bench.latency", "Time one batch from start to end.")
BENCH_THROUGHPUT = Command("vllm.bench.throughput", "Measure tokens a second, offline.")
BENCH_SERVE = Command("vllm.bench.serve", "Measure a running server's rate and latency.")
BENCH_TUNE = Command("vllm.bench.tune", "Find and save the best kernel settings for a model.")
PLUGINS_NEW = Command("vllm.cli.new_plugin", "Write a package for a new plugin, with its tests.")
