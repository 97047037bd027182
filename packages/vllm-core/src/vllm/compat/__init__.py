"""Upstream's module paths and spellings. Only `vllm/__init__.py` imports this."""
