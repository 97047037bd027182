"""Conversations become the ids that Transformers' template gives."""

import json

import pytest

from support.checkpoints import BOS, copy_checkpoint
from support.engines import greedy, start
from support.replies import tool
from support.tokenizers import CHAT_TEMPLATE
from vllm.exceptions import VLLMValidationError

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def llm():
    with start() as llm:
        yield llm


def prompt(llm, messages, **options):
    return llm.chat(messages, greedy(1), use_tqdm=False, **options)[0].prompt


def call(arguments):
    function = {"name": "f", "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}


def test_there_is_one_start_token(llm):
    conversations = [HELLO, [{"role": "system", "content": "Be brief."}, *HELLO]]
    outputs = llm.chat(conversations, greedy(1), use_tqdm=False)
    expected = llm.get_tokenizer().apply_chat_template(conversations, add_generation_prompt=True)
    assert [output.prompt_token_ids for output in outputs] == expected["input_ids"]
    assert outputs[0].prompt_token_ids.count(BOS) == 1


@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_content_as_parts(llm, role):
    def rendered(*texts):
        return prompt(
            llm, [{"role": role, "content": [{"type": "text", "text": x} for x in texts]}]
        )

    assert rendered("one") == prompt(llm, [{"role": role, "content": "one"}])
    assert f"{role}\none\ntwo<|end|>" in rendered("one", "two")


def test_a_template_that_loops_over_parts_gets_parts(llm):
    template = "{% for part in messages[0].content %}({{ part.text }}){% endfor %}"
    assert prompt(llm, HELLO, chat_template=template) == "(hello)"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("null", ""),
        ("", ""),
        (None, ""),
        ('{"a": {"b": "c"}}', 'a={"b": "c"};'),
        ({"a": 1}, "a=1;"),
    ],
)
def test_a_calls_arguments_reach_the_template_as_a_mapping(llm, arguments, shown):
    messages = [*HELLO, call(arguments)]
    assert f"assistant\nf({shown})<|end|>" in prompt(llm, messages)
    assert messages[1] == call(arguments)


def test_the_templates_options(llm):
    assert prompt(llm, HELLO, tools=[tool("f")]).startswith("<s>[f]")
    assert prompt(llm, HELLO, chat_template_kwargs={"mood": "Oh,"}).endswith("assistant\nOh,")
    assert prompt(llm, HELLO, add_generation_prompt=False).endswith("hello<|end|>")
    flags = {"add_generation_prompt": False, "continue_final_message": True}
    assert prompt(llm, HELLO, **flags).endswith("hello")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jinja", b"{}"),
        ("bom.jinja", "{}".encode("utf-8-sig")),
        ("blank lines.txt", b"\r\n{}\r\n\r\n"),
        ("wrapped.JSON", None),
    ],
)
def test_a_template_file_as_people_save_it(llm, tmp_path, name, content):
    template = CHAT_TEMPLATE + "a\n{{ 'b' }}"
    if content is None:
        content = json.dumps({"chat_template": template}).encode()
    else:
        content = content.replace(b"{}", template.replace("\n", "\r\n").encode())
    (tmp_path / name).write_bytes(content)
    assert prompt(llm, HELLO, chat_template=tmp_path / name) == prompt(llm, HELLO) + "a\nb"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "messages"),
        ("hello", {}, "messages"),
        ([{"content": "a"}], {}, r"messages\[0\].role"),
        ([{"role": "user", "content": 5}], {}, r"messages\[0\].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "multimodal"),
        ([call([1])], {}, "arguments"),
        (HELLO, {"continue_final_message": True}, "add_generation_prompt"),
        (HELLO, {"chat_template": "absent.jinja"}, "absent.jinja"),
        (HELLO, {"chat_template": "{% if %}"}, "template failed"),
        (HELLO, {"chat_template": "{{ raise_exception('No users.') }}"}, "No users"),
        (HELLO, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        (HELLO, {"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
        (HELLO, {"chat_template_content_format": "list"}, "chat_template_content_format"),
    ],
)
def test_a_bad_conversation_says_why(llm, messages, options, message):
    with pytest.raises(VLLMValidationError, match=message):
        prompt(llm, messages, **options)


def test_a_model_with_no_template_needs_one(tmp_path):
    copy_checkpoint(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    with start(tmp_path) as llm, pytest.raises(VLLMValidationError, match="no chat template"):
        prompt(llm, HELLO)
    with start(tmp_path, chat_template="{{ messages[0].content }}!") as llm:
        assert prompt(llm, HELLO) == "hello!"
