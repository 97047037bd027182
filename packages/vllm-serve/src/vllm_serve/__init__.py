"""The server: an engine in a child process, and HTTP routes and batch files over it.

engine/      the engine's process, and `AsyncLLM`, which talks to it
service.py   what routes and batches share, with no HTTP in it
dialects/    OpenAI's chat and completions, its Responses API, and Anthropic's Messages API
http/        the FastAPI app, its guards and its routes
batch/       `vllm run-batch`
metrics/     statistics, for the log and for Prometheus
page/        the page at /
"""
