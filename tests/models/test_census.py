"""Every causal model type in Transformers runs as the manual says, and gives its logprobs."""

import pytest

from support import census

pytestmark = pytest.mark.thorough
UPDATE = "Run `PYTHONPATH=tests python -m support.census`."


def test_the_manual_lists_every_type():
    assert list(census.documented()) == census.TYPES, UPDATE


@pytest.mark.parametrize("model_type", census.TYPES)
def test_a_type_runs_as_the_manual_says(model_type):
    assert census.how_it_runs(model_type) == census.documented()[model_type], UPDATE
