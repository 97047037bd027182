"""`vllm generate MODEL PROMPT`."""

import argparse
import io
import sys
from typing import Any

from vllm.config.args import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.frontend import load_chat_template, read_messages, render_chat, resolve_chat_template
from vllm.inputs import PromptType
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.types.conversation import Conversation

_SAMPLING_FLAGS = ("max_tokens", "temperature", "top_p", "top_k", "stop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL PROMPT [flags]"
    add = parser.add_argument
    add("model_name", metavar="MODEL", help="A hub name or a folder.")
    add("prompt", metavar="PROMPT", help="The prompt, or - to read standard input.")
    add(
        "--max-tokens",
        type=int,
        default=512,
        metavar="N",
        help="The most tokens to generate. Default: 512.",
    )
    add(
        "--temperature",
        type=float,
        metavar="X",
        help="The sampling temperature. Default: the model's, or else 0.",
    )
    add(
        "--top-p",
        type=float,
        metavar="X",
        help="Sample from the likeliest tokens whose probabilities add up to this.",
    )
    add("--top-k", type=int, metavar="N", help="Sample from this many of the likeliest tokens.")
    add("--stop", action="append", metavar="TEXT", help="End at this text. May be repeated.")
    add("--system-prompt", metavar="TEXT", help="A system message to go first.")
    add("--chat-template", metavar="FILE", help="A chat template, in place of the model's.")
    add("--raw", action="store_true", help="Continue the text, with no chat template.")
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(max_num_seqs=1)  # Larger batches would only lengthen the start.


def run(args: argparse.Namespace) -> None:
    from vllm.library.llm_engine import LLMEngine

    given = {name: x for name in _SAMPLING_FLAGS if (x := getattr(args, name)) is not None}
    SamplingParams(**given)  # A bad value needn't wait for the model.
    args.model, args.chat_template = args.model_name, load_chat_template(args.chat_template)
    text = _read_input() if args.prompt == "-" else args.prompt
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal may lack a character.
    with LLMEngine.from_engine_args(EngineArgs.from_cli_args(args)) as engine:
        values = {"temperature": 0.0, **engine.model_config.default_sampling, **given}
        params = SamplingParams(**values, output_kind=RequestOutputKind.DELTA)
        engine.add_request("0", _prompt(text, engine.get_tokenizer(), args), params)
        while engine.has_unfinished_requests():
            for output in engine.step():
                print(output.outputs[0].text, end="\n" * output.finished, flush=True)
                if output.error is not None:
                    raise output.error
                if output.outputs[0].finish_reason == "length":
                    print("[Cut off by --max-tokens or by the context's end.]", file=sys.stderr)


def _read_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise VLLMValidationError(f"Standard input must be UTF-8 text: {error}.") from None


def _prompt(text: str, tokenizer: Any, args: argparse.Namespace) -> PromptType:
    chat = args.system_prompt or resolve_chat_template(tokenizer, args.chat_template)
    if args.raw or not chat:
        return text
    messages = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages.append({"role": "user", "content": text})
    conversation = Conversation(messages=read_messages(messages), chat_template=args.chat_template)
    rendered = render_chat(tokenizer, conversation)
    return tokenizer.encode(rendered, add_special_tokens=False, verbose=False)
