"""Speculative decoding over HTTP."""

import pytest

from support.oracle import oracle
from support.servers import COMPLETIONS, Server, join, wait_for
from support.speculation import draft, target


@pytest.mark.slow
def test_a_stream_and_its_metrics():
    flags = "--spec-model", draft(), "--spec-tokens", 3, "--speculative-config.adaptive", "false"
    asked = {"prompt": [5, 6, 7], "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    with Server(target(), *flags) as server:
        (choice,) = join(server.ready().stream(COMPLETIONS, **asked))
        assert choice["token_ids"] == oracle(target()).greedy(asked["prompt"], 24)
        wait_for(server.is_idle)
        names = "drafts", "draft_tokens", "accepted_tokens"
        drafts, num_draft, num_accepted = (
            server.metric(f"spec_decode_num_{x}_total") for x in names
        )
        assert 0 < num_accepted < num_draft <= 3 * drafts
        name = "spec_decode_num_accepted_tokens_per_pos_total"
        assert num_accepted == sum(server.metric(name, position=str(i)) for i in range(3))
        assert server.metric("generation_tokens_total") == 24
