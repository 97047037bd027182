"""`vllm plugins new`."""
