"""Dual-chunk attention with sparse prompts, as in Qwen2.5-1M: its layer and its reference."""
