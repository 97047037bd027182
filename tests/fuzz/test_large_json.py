"""What works on a large body in slices gives the same result wherever they are cut."""

import json

import pytest

from support import fuzzing
from vllm import sliced_json
from vllm_serve import limits
from vllm_serve.errors import APIError
from vllm_serve.options import ServiceOptions

DAMAGE = [*fuzzing.CHARACTERS, "\\u", "\\ud83d", "\\ude42", "\\u12", "NaN", "01", "٢", ",]"]


def outcome(parse, data):
    try:
        return repr(parse(data))
    except json.JSONDecodeError:
        return "refused"


def test_the_parser_agrees_with_pythons(runs, monkeypatch):
    monkeypatch.setattr(sliced_json, "SLICE", 4)
    for rng in runs(1500):
        ids = [rng.randrange(99) for _ in range(rng.choice([0, 16, 17, 40]))]
        layout = rng.choice([{}, {"indent": 1}, {"separators": (",", ":")}])
        good = json.dumps([fuzzing.value(rng, 4), ids], ensure_ascii=rng.random() < 0.5, **layout)
        for text in good, fuzzing.damaged_text(rng, good, DAMAGE):
            data = text.encode(rng.choice(["utf-8", "utf-8-sig"]))
            assert outcome(sliced_json.loads, data) == outcome(json.loads, data), text


@pytest.mark.parametrize("unit", ["🙂", '\\"', "a\ud83d🙂", "東\n"])
def test_long_strings_and_lists(unit):
    value = {unit * 9000: "a" + unit * 50_000, "ids": [*range(10_000), 0.5, 7]}
    assert sliced_json.loads(json.dumps(value)) == json.loads(json.dumps(value))


def test_limits_are_the_same_in_slices(runs, monkeypatch):
    def refusal(body, options, size):
        monkeypatch.setattr(limits, "SLICE", size)
        with pytest.raises(APIError) as caught:
            limits.check_json(body, options)
        return caught.value.message

    for rng in runs(200):
        body = json.dumps([[fuzzing.value(rng, 3)]]).encode()
        for options in ServiceOptions(max_json_depth=1), ServiceOptions(max_json_values=1):
            assert refusal(body, options, rng.randrange(1, 9)) == refusal(body, options, len(body))
