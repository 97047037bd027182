"""Outputs are the same however the engine's tokens are grouped."""

import random

import pytest

from support.checkpoints import EOS, checkpoint
from vllm import EngineArgs, SamplingParams
from vllm.frontend import Preparer, Tracker, load_tokenizer
from vllm.sampling_params import RequestOutputKind
from vllm.types.messages import EngineOutput

WORDS = ["the", " the", " dog", "o", " ", "東京", "🦊", "é", "<|end|>"]


@pytest.fixture(scope="module")
def preparer():
    config = EngineArgs(checkpoint(), device="cpu").create_engine_config()
    return Preparer(config, load_tokenizer(config.model_config), 512)


def result(preparer, tokens, values, kind, sizes):
    request = preparer.prepare("0", "a", SamplingParams(max_tokens=99, output_kind=kind, **values))
    tracker, shown, at = Tracker(), [], 0
    tracker.add(request)
    while tracker:
        batch = []
        for size in sizes(), sizes():
            if group := tokens[at : (at := at + size)]:
                reason = "stop" if group[-1] == EOS else "length" if at >= len(tokens) else None
                batch.append(EngineOutput(request.engine_requests[0].id, group, reason))
        shown += (output.outputs[0] for output in tracker.process(batch)[0])
    parts = shown if kind is RequestOutputKind.DELTA else shown[-1:]
    ids = [token for part in parts for token in part.token_ids]
    return "".join(part.text for part in parts), ids, shown[-1].finish_reason, shown[-1].stop_reason


def test_any_grouping_and_kind_gives_the_same_completion(preparer):
    rng, reasons = random.Random(0), set()
    for _ in range(300):
        text = "".join(rng.choices(WORDS, k=12))
        tokens = preparer.tokenizer.encode(text, add_special_tokens=False)[: rng.randint(1, 40)]
        tokens += [EOS] * rng.randrange(2)
        values = {
            "stop": ["".join(rng.choices(WORDS, k=2)) for _ in range(rng.randrange(4))],
            "include_stop_str_in_output": rng.random() < 0.5,
            "skip_special_tokens": rng.random() < 0.5,
            "min_tokens": rng.choice([0, 5]),
        }
        whole = result(preparer, tokens, values, RequestOutputKind.FINAL_ONLY, lambda: 99)
        reasons.add((whole[2], type(whole[3])))
        for kind in RequestOutputKind:
            assert result(preparer, tokens, values, kind, lambda: rng.randint(1, 4)) == whole
    assert len(reasons) == 3
