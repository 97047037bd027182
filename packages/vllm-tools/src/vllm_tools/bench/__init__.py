"""`vllm bench`: measuring speed."""
