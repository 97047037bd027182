"""On random schemas, the masks and `jsonschema` agree on which answers are valid."""

import json
import random
import re

import jsonschema
import pytest

from support import schemas
from vllm.exceptions import VLLMValidationError

SEEDS = [range(100), pytest.param(range(100, 1500), marks=pytest.mark.thorough)]


def _pattern(validator, pattern, value, schema):
    if isinstance(value, str) and not re.search(pattern.replace("$", r"\Z"), value):
        yield jsonschema.ValidationError("As in ECMAScript, $ is only the very end.")


Oracle = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": _pattern})


def usable_cases(masks, seeds):
    """A schema may be refused only if none of its values is valid."""
    for seed in seeds:
        rng = random.Random(seed)
        schema, make = schemas.case(rng)
        is_valid = Oracle(schema, format_checker=jsonschema.FormatChecker()).is_valid
        values = [make() for _ in range(12)]
        try:
            masks.start(json=schema)
        except VLLMValidationError as error:
            assert "can satisfy it" in str(error) and not any(map(is_valid, values)), (seed, schema)
        else:
            yield seed, rng, schema, is_valid, values


@pytest.mark.parametrize("seeds", SEEDS)
def test_an_answer_gets_out_if_and_only_if_it_is_valid(masks, seeds):
    verdicts = []
    for seed, rng, schema, is_valid, values in usable_cases(masks, seeds):
        for value in values:
            text = schemas.written(rng, value)
            verdicts.append(is_valid(value))
            assert masks.accepts(text, json=schema) == verdicts[-1], (seed, schema, text)
    assert 0.25 < sum(verdicts) / len(verdicts) < 0.75


@pytest.mark.parametrize("seeds", SEEDS)
def test_whatever_the_masks_let_end_is_valid(masks, seeds):
    ended = failed = 0
    for seed, rng, schema, is_valid, _ in usable_cases(masks, seeds):
        for _ in range(3):
            try:
                text = masks.wander(rng, favoured='"]},', json=schema)
            except ValueError as error:
                assert re.search("breaks the schema's|can satisfy it", str(error)), (seed, schema)
                failed += 1
            else:
                assert text is None or is_valid(json.loads(text)), (seed, schema, text)
                ended += text is not None
    assert ended > 2 * len(seeds) and failed < ended / 10
