"""What speculative decoding costs and gains, for one request, against an engine without it.

    python benchmarks/speculation.py verify --model benchmarks/shapes/llama-3-8b --load-format dummy
    python benchmarks/speculation.py ngram --model HuggingFaceTB/SmolLM2-135M-Instruct

`verify` times steps that each check a draft, with the host's share, which no overlap
hides. `ngram` times a chat model as it edits texts, and as it writes what it has never seen. Other
flags go to the engine.
"""

import json
import random
import statistics
import time
from dataclasses import replace
from pathlib import Path

from vllm import LLM, EngineArgs, SamplingParams
from vllm.plugins.kinds import PROPOSERS
from vllm.speculation.ngram import NgramProposer
from vllm.utils import FlexibleArgumentParser

CODE = '''\
def summarize(orders, tax_rate):
    """Return the number of paid orders, and their total with tax."""
    count = 0
    total = 0.0
    for order in orders:
        if order["status"] != "paid":
            continue
        count += 1
        for item in order["items"]:
            total += item["price"] * item["quantity"]
        if order.get("coupon"):
            total -= order["coupon"]["amount"]
    return count, round(total * (1 + tax_rate), 2)
'''
LETTER = """\
Dear Ms. Alvarez, thank you for you're letter of the third of May. We have looked into the delay \
with your order, and found that the parcel was sent to our old warehouse by mistake. A new one \
left this morning and should reach you by Friday. We are sorry for the trouble that this has \
caused, and we have refunded the cost of shipping to your card. If the parcel does not arrive in \
time, please call our office, and we will send someone to deliver it by hand.
"""
SETTINGS = """\
{"name": "inventory", "version": "2.4.1", "server": {"host": "localhost", "port": 8080, "workers": \
4}, "database": {"driver": "postgres", "user": "admin", "pool_size": 12, "timeout_seconds": 30}, \
"logging": {"level": "info", "file": "inventory.log", "rotate": true}, "features": ["search", \
"export", "barcodes"]}
"""
EDITS = [
    f"{CODE}\nRewrite this function with `count` renamed to `paid`.",
    f"{LETTER}\nRewrite this letter with its spelling corrected. Change nothing else.",
    f"{SETTINGS}\nRewrite this JSON with the port changed to 9000.",
]
TOPICS = ["a lighthouse keeper", "the first day of spring", "a journey by train"]
TURN = 16  # Tokens.


class AlwaysProposing(NgramProposer):
    """Does ngram's search, and then proposes at random, so that a step gives one token."""

    def propose(self, tokens, max_tokens):
        super().propose(tokens, max_tokens)
        return [random.randrange(256) for _ in range(max_tokens)]


def counts(llm):
    names = ["vllm:spec_decode_num_draft_tokens", "vllm:spec_decode_num_accepted_tokens"]
    return [next(x.value for x in llm.get_metrics() if x.name == name) for name in names]


def step_ms(engine_args, args):
    """The median of runs of `--tokens` steps, after a first."""
    times = []
    with LLM(**vars(engine_args)) as llm:
        engine = llm.llm_engine
        for _ in range(1 + args.runs):
            prompt = random.choices(range(llm.model_config.vocab_size), k=args.context)
            engine.add_request(
                "0", prompt, SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
            )
            for _ in range(8):
                engine.step()
            start = time.perf_counter()
            for _ in range(args.tokens):
                engine.step()
            times.append((time.perf_counter() - start) / args.tokens * 1000)
            engine.abort_request("0")
        if engine_args.speculative_config:
            assert counts(llm)[0] >= args.draft_tokens * args.tokens * len(times)
    return statistics.median(times[1:])


def verify(plain, args):
    PROPOSERS.register("always", AlwaysProposing)
    plain = replace(plain, skip_tokenizer_init=True)
    config = {
        "method": "always",
        "num_speculative_tokens": args.draft_tokens,
        "adaptive": False,
    }
    verifying = step_ms(replace(plain, speculative_config=config), args)
    alone = step_ms(plain, args)
    return {"plain_ms": alone, "verifying_ms": verifying, "ratio": verifying / alone}


def race(engines, prompt, params):
    """Each engine's seconds to the first token and in all, and the number of tokens.

    They take turns of a few tokens, so that a change in the machine's speed reaches both.
    """
    first, whole, outputs = {}, dict.fromkeys(engines, 0.0), {engine: [] for engine in engines}
    for engine in engines:
        engine.add_request("0", prompt, params)
    for goal in range(1, params.max_tokens + TURN, TURN):
        for engine in engines:
            start = time.perf_counter()
            while len(outputs[engine]) < goal and engine.has_unfinished_requests():
                for output in engine.step():
                    outputs[engine] = list(output.outputs[0].token_ids)
            whole[engine] += time.perf_counter() - start
            first.setdefault(engine, whole[engine])
    one, other = outputs.values()
    assert one == other
    return *first.values(), *whole.values(), len(one)


def ngram(plain, args):
    """Over all prompts and runs together."""
    config = {"method": "ngram", "num_speculative_tokens": args.draft_tokens}
    plain = replace(plain, enable_prefix_caching=False)
    stories = [f"Write a story about {topic}." for topic in TOPICS]
    workloads = {
        "editing": (EDITS, SamplingParams(temperature=0, max_tokens=2 * args.tokens)),
        "writing": (stories, SamplingParams(seed=0, max_tokens=args.tokens, ignore_eos=True)),
    }
    results = {}
    with LLM(**vars(plain)) as base, LLM(**vars(plain) | {"speculative_config": config}) as llm:
        engines, template = (
            (base.llm_engine, llm.llm_engine),
            llm.get_tokenizer().apply_chat_template,
        )
        for name, (texts, params) in workloads.items():
            chats = [[{"role": "user", "content": text}] for text in texts]
            prompts = template(chats, add_generation_prompt=True, return_dict=False)
            before = counts(llm)
            rows = [race(engines, prompt, params) for prompt in prompts * args.runs]
            first_without, first, without, whole, length = map(sum, zip(*rows, strict=True))
            num_draft, num_accepted = (
                now - then for now, then in zip(counts(llm), before, strict=True)
            )
            results[name] = {
                "plain_tokens_per_s": length / without,
                "tokens_per_s": length / whole,
                "speedup": without / whole,
                "speedup_after_the_first_token": (without - first_without) / (whole - first),
                "accepted": f"{num_accepted} of {num_draft}",
            }
    return results


def main():
    parser = FlexibleArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["verify", "ngram"])
    parser.add_argument("--draft-tokens", "--guesses", type=int, default=4)
    parser.add_argument("--context", type=int, default=512, help="The prompt's tokens, for verify.")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--output-json")
    args = EngineArgs.add_cli_args(parser).parse_args()
    measure = verify if args.what == "verify" else ngram
    report = json.dumps(measure(EngineArgs.from_cli_args(args), args), indent=2)
    print(report)
    if args.output_json:
        Path(args.output_json).write_text(report)


if __name__ == "__main__":
    main()
