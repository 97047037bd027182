"""`vllm chat` and `vllm complete`, and the HTTP client that `vllm bench serve` shares."""
