"""From a request and a model to a constraint and a parser."""

import pytest

from support.replies import read, tool
from support.tokenizers import byte_level_tokenizer
from vllm.exceptions import PluginError, VLLMValidationError
from vllm.parsers import Parsers
from vllm.plugins.general import load_plugin_file
from vllm.plugins.kinds import TOOL_PARSERS

TOOLS = [tool("f")]
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("Reply within <tool_call></tool_call> tags", "hermes"),
        ('<|start_header_id|> {"name": name, "parameters": arguments}', "llama3_json"),
        ("[AVAILABLE_TOOLS] [TOOL_CALLS]", "mistral"),
        ("<|python_start|>", "pythonic"),
        ("<tool_call><function=example>", "qwen3_coder"),
        ("<tool_call><arg_key>", "glm47"),
        ("<|channel|>final<|message|>", "openai"),
        ("<tool_call> or [TOOL_CALLS]", None),
        ("{{ messages }}", None),
    ],
)
def test_the_template_picks_a_parser_only_when_that_is_clear(template, name):
    assert Parsers(None, chat_template=template).tool_parser is (name and TOOL_PARSERS.load(name))


def test_tool_choice_none_leaves_the_text_alone():
    plan = Parsers(None, tool_parser="hermes").plan({"tools": TOOLS, "tool_choice": "none"}, "")
    assert plan.is_plain and read(plan, CALL) == (CALL, "", [], "stop")


@pytest.mark.parametrize(
    ("body", "parameter", "cause"),
    [
        ({"tools": TOOLS}, "tool_choice", "--tool-call-parser"),
        ({"tool_choice": "required"}, "tool_choice", "empty"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "must be"),
        ({"tools": TOOLS, "tool_choice": tool("g")}, "tool_choice", "'g'"),
        ({"tools": TOOLS * 2}, "tools", "repeats"),
        ({"tools": [{}]}, "tools", "function.name"),
        ({"tools": 3}, "tools", "a list"),
        ({"tools": [tool("f", {"type": "string"})], "tool_choice": "required"}, "tools", "object"),
        ({"tools": [tool("f", {"$ref": "#/x"})], "tool_choice": "required"}, "tools", "'#/x'"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_object"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs", "regexp"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "one of"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "guided_regex"),
    ],
)
def test_a_bad_request_names_its_field(body, parameter, cause):
    with pytest.raises(VLLMValidationError, match=cause) as caught:
        Parsers(None).plan(body, "")
    assert caught.value.parameter == parameter


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}}},
        {"structured_outputs": {"json": {"enum": [1]}, "regex": None}},
        {"guided_json": {"enum": [1]}, "guided_regex": None, "response_format": {"type": "text"}},
        {"guided_json": {"enum": [1]}, "response_format": {"type": "json_object"}},
    ],
)
def test_every_spelling_of_a_schema(body):
    assert Parsers(None).plan(body, "").structured_outputs.json == {"enum": [1]}


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("<|start|>", "<think>Hm.</think>\n\nYes.", "Hm.", "Yes."),
        ("<|start|>", "Yes, </think> ends it.", "", "Yes, </think> ends it."),
        ("<|start|>", "<think>Cut </thi", "Cut </thi", ""),
        ("<|start|><think>\n", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("<|start|><think>\n", "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        ("<|start|><think>\n\n</think>\n\n", "Yes.", "", "Yes."),
        ("What is <think>?<|end|><|start|>", "A tag.", "", "A tag."),
    ],
)
@pytest.mark.parametrize("name", ["deepseek_r1", "qwen3"])
def test_reasoning_starts_where_the_prompt_leaves_it(name, prompt, text, reasoning, content):
    tokenizer = byte_level_tokenizer()
    plan = Parsers(tokenizer, reasoning_parser=name).plan({}, tokenizer.encode(prompt))
    assert read(plan, text) == read(plan, list(text)) == (content, reasoning, [], "stop")


def test_a_call_inside_the_reasoning_is_not_made():
    plan = Parsers(None, tool_parser="hermes", reasoning_parser="qwen3").plan({"tools": TOOLS}, "")
    assert read(plan, f"<think>{CALL}</think>{CALL}") == ("", CALL, [("f", "{}")], "tool_calls")


def test_markers_that_are_special_tokens_are_kept():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
    parsers = Parsers(tokenizer, tool_parser="mistral")
    assert parsers.plan({"tools": TOOLS}, "").keep_special_tokens
    assert not parsers.plan({}, "").keep_special_tokens


def test_the_plugin_in_the_docs_works(tmp_path, request, monkeypatch):
    monkeypatch.setattr(TOOL_PARSERS, "_claims", dict(TOOL_PARSERS._claims))
    source = (request.config.rootpath / "docs/tools.md").read_text().split("```python")[-1]
    (tmp_path / "plugin.py").write_text(source.partition("```")[0])
    load_plugin_file(str(tmp_path / "plugin.py"))
    plan = Parsers(None, tool_parser="at_call").plan({"tools": TOOLS}, "")
    message = read(plan, list('Hi. @call {"name": "f", "arguments": {"a": 1}}'))
    assert message == ("Hi.", "", [("f", '{"a": 1}')], "tool_calls")


def test_an_unknown_parser_lists_the_known():
    with pytest.raises(PluginError, match="hermes"):
        Parsers(None, tool_parser="hermez")
