"""Between users' text and the engine's token ids.

conversation -> chat.py -> prompt -> preparer.py -> loader.py -> engine -> tracker.py -> outputs

`FrontEnd` joins the preparer and the tracker, under both `LLMEngine` and `AsyncLLM`.
"""

from vllm.config.tokenizer import get_tokenizer, load_tokenizer
from vllm.frontend.chat import load_chat_template, render_chat, resolve_chat_template
from vllm.frontend.messages import read_messages
from vllm.frontend.preparer import Preparer
from vllm.frontend.request import PreparedRequest
from vllm.frontend.tracker import Tracker
from vllm.frontend.turns import multi_modal_data

__all__ = [
    "PreparedRequest",
    "Preparer",
    "Tracker",
    "get_tokenizer",
    "load_chat_template",
    "load_tokenizer",
    "multi_modal_data",
    "read_messages",
    "render_chat",
    "resolve_chat_template",
]
