"""The entry points."""

from vllm.api import Command

CHAT = Command("vllm_tools.client.chat", "Talk to a running server.")
COMPLETE = Command("vllm_tools.client.complete", "Have a running server continue text.")
PLAN = Command(
    "vllm_tools.planning.command", "Say whether a model fits, what it holds, and its speed limit."
)
BENCH_LATENCY = Command("vllm_tools.bench.latency", "Time one batch from start to end.")
BENCH_THROUGHPUT = Command("vllm_tools.bench.throughput", "Measure tokens a second, offline.")
BENCH_SERVE = Command("vllm_tools.bench.serve", "Measure a running server's rate and latency.")
BENCH_TUNE = Command("vllm_tools.bench.tune", "Find and save the best kernel settings for a model.")
PLUGINS_NEW = Command(
    "vllm_tools.scaffold.command", "Write a package for a new plugin, with its tests."
)
