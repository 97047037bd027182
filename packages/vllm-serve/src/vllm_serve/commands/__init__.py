"""The commands that this package adds to `vllm`."""

from vllm.api import Command

SERVE = Command("vllm_serve.commands.serve", "Run the OpenAI-compatible server.")
RUN_BATCH = Command("vllm_serve.commands.run_batch", "Answer a file in OpenAI's batch format.")
