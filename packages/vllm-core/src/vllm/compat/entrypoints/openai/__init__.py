"""The OpenAI-compatible server and batch runner, under upstream's names."""
