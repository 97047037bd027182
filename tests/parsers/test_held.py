"""Masks let out each family's valid calls, and no others. Markup is in special tokens here."""

import json
import random
import re

import jsonschema
import pytest
from transformers import AutoTokenizer

from support.call_formats import DSML, PARAMETERS, PROMPTS, TOOLS, WRITERS, random_calls
from support.checkpoints import save_checkpoint
from support.constraints import Masks
from support.replies import read, tool
from vllm.exceptions import VLLMValidationError
from vllm.parsers import Parsers

HELD = [name for name in WRITERS if name != "minimax_m3"]
MARKED = [name for name in HELD if name not in ("llama3_json", "pythonic")]
VALID = {"text": "a", "days": 3}
INVALID = [
    ("got", VALID),
    ("get", {"text": "a"}),
    ("get", VALID | {"days": 31}),
    ("get", VALID | {"unit": "K"}),
    ("get", VALID | {"zip": "0a7"}),
    ("get", VALID | {"other": 1}),
]


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("markup"), vocab_size=448)
    written = "".join(write([("get", VALID)]) for write in WRITERS.values())
    special = re.findall(r"<\|[^<>]*>|<\w*\|>|<\uff5c[^<>\uff5c]*\uff5c>|\[[A-Z_]{4,}\]", written)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*dict.fromkeys(special), DSML], special_tokens=True)
    tokenizer.add_tokens(["=get", ">\n", '{"', ".get", "=got"])  # These go past triggers.
    tokenizer.save_pretrained(folder)
    yield (masks := Masks(folder))
    masks.close()


def plan_for(name, **body):
    return Parsers(None, tool_parser=name).plan({"tools": TOOLS} | body, PROMPTS.get(name, ""))


def held_by(plan):
    return vars(plan.structured_outputs)


@pytest.mark.parametrize(
    ("name", "choice"), [*((x, "auto") for x in MARKED), *((x, "required") for x in HELD)]
)
def test_valid_calls_pass_and_no_others(masks, name, choice):
    rng, constraint = random.Random(0), held_by(plan_for(name, tool_choice=choice))
    count = 1 if choice == "required" and name in ("openai", "muse", "inkling") else 2
    for _ in range(6):
        text = WRITERS[name](random_calls(rng, count))
        assert masks.accepts(text, **constraint), text
    for call in INVALID:
        assert not masks.accepts(WRITERS[name]([call]), **constraint), call
    assert masks.accepts("Just <words> here.", **constraint) == (choice == "auto")


@pytest.mark.parametrize("name", HELD)
def test_whatever_a_model_writes_is_a_valid_call(masks, name):
    """Its strings are short, as a random one would never end."""
    rng, get = random.Random(0), PARAMETERS["get"]
    members = get["properties"] | {"text": {"type": "string", "minLength": 1, "maxLength": 3}}
    members["place"] = {"type": "array", "items": {"enum": ["a", 1]}, "maxItems": 2}
    tools = [tool("get", schema := get | {"properties": members, "additionalProperties": False})]
    plan = plan_for(name, tools=tools, tool_choice=tools[0])
    texts = [masks.wander(rng, most_tokens=600, **held_by(plan)) for _ in range(5)]
    assert any(texts)
    for message in (read(plan, text) for text in texts if text):
        ((called, arguments),) = message.calls
        assert (called, message.content, message.finish_reason) == ("get", "", "tool_calls")
        jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("hermes", "{}"),
        ("qwen3_coder", "{}"),
        (
            "openai",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}",
        ),
    ],
)
def test_tools_and_a_response_format_work_together(masks, name, answer):
    schema = {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}
    plan = plan_for(
        name, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )
    assert masks.accepts(WRITERS[name]([("get", VALID)]), **held_by(plan))
    for text, valid in ("3", True), ("7", False), ("Hi", False):
        assert masks.accepts(answer.format(text), **held_by(plan)) == valid
    assert read(plan, answer.format("3")).content == "3"


def test_a_schema_that_cannot_be_used_fails_only_a_request_that_insists(masks):
    tools = [
        tool(
            "odd",
            {
                "properties": {"a": {"minimum": 2, "maximum": 1, "type": "integer"}},
                "required": ["a"],
            },
        )
    ]
    constraint = held_by(plan_for("qwen3_coder", tools=[*tools, *TOOLS]))
    assert masks.accepts(WRITERS["qwen3_coder"]([("odd", {"b": 1})]), **constraint)
    assert not masks.accepts(WRITERS["qwen3_coder"](INVALID[1:2]), **constraint)
    with pytest.raises(VLLMValidationError, match="the tool 'odd', no value can satisfy"):
        masks.start(**held_by(plan_for("qwen3_coder", tools=tools, tool_choice="required")))


def test_the_variable_that_leaves_calls_free(monkeypatch):
    monkeypatch.setenv("VLLM_ENFORCE_STRICT_TOOL_CALLING", "0")
    assert plan_for("hermes").structured_outputs is None
    assert plan_for(
        "hermes", tools=[{"function": TOOLS[0]["function"] | {"strict": True}}]
    ).holds_calls
