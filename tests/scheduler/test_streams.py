"""Which requests shorten the steps of others."""

import pytest

from support.checkpoints import random_prompts
from support.engines import drain, greedy, start
from vllm.sampling_params import RequestOutputKind


@pytest.fixture(scope="module")
def llm():
    with start(streaming_step_tokens=32, enable_prefix_caching=False) as own:
        yield own


@pytest.mark.parametrize(
    ("kind", "tokens"), [("DELTA", 32), ("CUMULATIVE", 32), ("FINAL_ONLY", 101)]
)
def test_only_a_watched_request_bounds_the_step(llm, kind, tokens):
    engine, (prompt,) = llm.llm_engine, random_prompts(100)
    (alone,) = llm.generate([prompt], greedy(3), use_tqdm=False)
    engine.add_request("first", "a", greedy(9, output_kind=RequestOutputKind[kind]))
    engine.step()
    engine.add_request("second", prompt, greedy(3))
    before = engine.stats().computed_tokens
    engine.step()
    assert engine.stats().computed_tokens - before == tokens
    *_, last = (output for output in drain(engine) if output.request_id == "second")
    assert last.outputs[0].token_ids == alone.outputs[0].token_ids
