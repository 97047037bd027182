"""Between users' text and the engine's token ids. The two halves here hold no engine.

tokenizer = load_tokenizer(config.model_config)  # None with skip_tokenizer_init.
preparer = Preparer(config, tokenizer, engine.info.max_model_len)
tracker = Tracker()

prompt = render_chat(tokenizer, messages, tools=tools)  # Then add_special_tokens=False.
request = preparer.prepare(request_id, prompt, params)  # Checks all. Safe in any thread.
tracker.add(request)
for sequence in request.engine_requests:
    engine.add(sequence)

outputs, unwanted = tracker.process(engine.step())  # At most one output for each request.
engine.abort(unwanted)  # Sequences that met a stop string, say.

outputs, unwanted = tracker.abort([request_id])
"""

from vllm.config.tokenizer import get_tokenizer, load_tokenizer
from vllm.frontend.chat import load_chat_template, render_chat, resolve_chat_template
from vllm.frontend.messages import chat_images
from vllm.frontend.preparer import Preparer
from vllm.frontend.request import Request
from vllm.frontend.tracker import Tracker

__all__ = [
    "Preparer",
    "Request",
    "Tracker",
    "chat_images",
    "get_tokenizer",
    "load_chat_template",
    "load_tokenizer",
    "render_chat",
    "resolve_chat_template",
]
