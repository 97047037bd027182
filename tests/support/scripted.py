"""A server whose model says what a test tells it to, unless a constraint forbids that."""

import json
from contextlib import contextmanager

from support.checkpoints import save_checkpoint
from support.plugins import site
from support.servers import Server

# The server knows both formats from it: calls in XML, after reasoning.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    "<tool_call><function={{ call.function.name }}>"
    "{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)

# It takes one sequence at a time, and keeps a record of the last prompt.
_MODEL = """
import json
import os
from pathlib import Path

import torch
from transformers import AutoTokenizer

from vllm_models.llama import Mistral

class Scripted(Mistral):
    def __init__(self, config):
        super().__init__(config)
        self.tokenizer = AutoTokenizer.from_pretrained(config.name_or_path)
        self.folder = Path(os.environ["SCRIPT_FOLDER"])

    def forward(self, batch):
        hidden = super().forward(batch)
        if int(batch.positions[0]) == 0:
            prompt = self.tokenizer.decode(batch.token_ids.tolist())
            (self.folder / "prompt.txt").write_text(prompt)
            rules = json.loads((self.folder / "script.json").read_text())
            reply = next((reply for cue, reply in rules if cue in prompt), "")
            tokens = self.tokenizer.encode(reply, add_special_tokens=False)
            self.reply = dict(enumerate(tokens, len(batch.token_ids) - 1))
        self.next = self.reply.get(int(batch.positions[-1]), self.tokenizer.eos_token_id)
        return hidden

    def logits(self, hidden):
        logits = torch.zeros(len(hidden), self.config.vocab_size)
        logits[:, self.next] = 100
        return logits
"""


@contextmanager
def scripted_server(folder, context=131072):
    """Its `script` takes pairs: the reply is that of the first whose cue is in the prompt."""
    model = save_checkpoint(folder / "model", "mistral", max_position_embeddings=context)
    with site(folder) as install:
        install("scripted", _MODEL, {"vllm.plugins.v1.models": "Scripted = scripted:Scripted"})
    (folder / "script.json").write_text("[]")
    flags = "--enforce-eager --max-num-seqs 1 --no-enable-prefix-caching --served-model-name tiny"
    flags = [*flags.split(), "--max-num-batched-tokens", context, "--chat-template", TEMPLATE]
    flags += ["--hf-overrides", json.dumps({"architectures": ["Scripted"]})]
    with Server(
        model, *flags, env={"PYTHONPATH": str(folder), "SCRIPT_FOLDER": str(folder)}
    ) as server:
        server.script = lambda *rules: (folder / "script.json").write_text(json.dumps(rules))
        server.last_prompt = (folder / "prompt.txt").read_text
        yield server.ready()
        assert "Traceback" not in server.log, server.log
