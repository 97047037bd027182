"""All of a chat reaches the prompt, whatever the template knows. Or an error names the rest."""

import itertools
import json
import random

import pytest

from support.replies import tool
from support.tokenizers import byte_level_tokenizer
from vllm.exceptions import VLLMValidationError
from vllm.frontend import read_messages, render_chat
from vllm.types.conversation import Conversation, read_tools

ANY_ROLE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
FOUR_ROLES = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}"
)
LAST_SYSTEM = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    "{% for m in messages if m.role in ['user', 'assistant'] %}<{{ m.role }}>{{ m.content }}"
    "{% endfor %}"
)
TAKING_TURNS = (
    "{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Take turns.') }}"
    "{% endif %}<{{ m.role }}>{{ m.content | trim }}{% endfor %}"
)
FIRST_CALL = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{% if m.tool_calls %}"
    "CALL {{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
STRICT = (
    "{{ tools | tojson if tools }}{% set turn = namespace(user=true) %}{% for m in messages %}"
    "{% if m.tool_calls %}{% for call in m.tool_calls %}"
    "{% if call.id | length != 9 %}{{ raise_exception('An id has nine letters.') }}{% endif %}"
    "CALL {{ call.id }} {{ call.function | tojson }}{% endfor %}"
    "{% elif m.role == 'tool' %}RESULT {{ m.tool_call_id }} {{ m.content }}"
    "{% elif m.role != ('user' if turn.user else 'assistant') %}{{ raise_exception('Turns.') }}"
    "{% else %}{% set turn.user = not turn.user %}<{{ m.role }}>{{ m.content }}{% endif %}"
    "{% endfor %}"
)
ARGUMENTS_AS_TEXT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls %}"
    "{{ 'CALL ' + call.function.name + call.function.arguments }}{% endfor %}{% endfor %}"
)
FIRST_PART = "{% for m in messages %}<{{ m.role }}>{{ (m.content or [{}])[0].text }}{% endfor %}"
TEMPLATES = [
    ANY_ROLE,
    FOUR_ROLES,
    LAST_SYSTEM,
    TAKING_TURNS,
    FIRST_CALL,
    STRICT,
    ARGUMENTS_AS_TEXT,
    FIRST_PART,
]


@pytest.fixture(scope="module")
def render():
    tokenizer = byte_level_tokenizer()

    def render(template, *messages, tools=None, content_format="auto", **options):
        conversation = Conversation(
            messages=read_messages(messages),
            tools=read_tools(tools),
            chat_template=template,
            **options,
        )
        return render_chat(tokenizer, conversation, content_format=content_format)

    return render


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*names, content=None, arguments="{}"):
    functions = [{"name": name, "arguments": arguments} for name in names]
    listed = [{"id": f"id-{x['name']}", "type": "function", "function": x} for x in functions]
    return said("assistant", content, tool_calls=listed)


def result(name, content):
    return said("tool", content, tool_call_id=f"id-{name}")


USER = said("user", "hi")


@pytest.mark.parametrize("template", [FOUR_ROLES, ANY_ROLE])
def test_a_developer_is_the_system(render, template):
    assert render(template, said("developer", "Be brief."), USER) == "<system>Be brief.<user>hi"


def test_unless_the_template_knows_that_role(render):
    template = FOUR_ROLES.replace("'tool'", "'developer'")
    assert render(template, said("developer", "Be brief."), USER) == "<developer>Be brief.<user>hi"


def test_system_messages_that_a_template_has_no_place_for(render):
    messages = said("system", "a"), said("system", "b"), USER, said("system", "c")
    assert render(LAST_SYSTEM, *messages) == "a\nb<user>hi<user>c"
    assert render(TAKING_TURNS, *messages) == "<user>a\nb\nhi\nc"
    assert render(ANY_ROLE, *messages) == "<system>a<system>b<user>hi<system>c"


def test_tools_and_documents_are_written_out_if_the_template_has_none(render):
    document = {"title": "Oslo", "text": "It rains."}
    assert render(ANY_ROLE, USER, tools=[tool("f")], documents=[document]) == (
        f"<system>Documents:\n{json.dumps(document)}\n"
        f"You can call these tools:\n{json.dumps(tool('f'))}<user>hi"
    )


def test_calls_keep_the_templates_own_form_where_they_can(render):
    messages = USER, calls("f", "g", content="Wait."), result("g", "2"), result("f", "1")
    f, g = (json.dumps({"name": name, "arguments": {}}) for name in "fg")
    assert render(FIRST_CALL, *messages) == (
        f"<user>hi<assistant>Wait.<assistant>CALL {g}<tool>2<assistant>CALL {f}<tool>1"
    )
    assert render(ARGUMENTS_AS_TEXT, *messages).count("CALL f{}CALL g{}") == 1
    assert render(TAKING_TURNS, *messages) == (
        f"<user>hi<assistant>Wait.\n{f}\n{g}<user>Result of g:\n2\nResult of f:\n1"
    )
    strict = render(STRICT, *messages, USER)
    assert (strict.count("CALL"), strict.count("RESULT")) == (2, 2)
    assert strict.count(strict.split("CALL ")[1][:9]) == 2  # The call's id, and its result's.


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", '"text"', r'{"a": "\ud83d"}'])
def test_arguments_that_are_no_object_are_kept_as_they_were_written(render, arguments):
    shown = render(FIRST_CALL, USER, calls("f", arguments=arguments)).split("CALL ")[1]
    assert json.loads(shown) == {"name": "f", "arguments": {"INVALID_JSON": arguments}}


def test_older_and_rarer_spellings(render):
    older = said("assistant", None, function_call={"name": "f", "arguments": '{"input": "x"}'})
    custom = {"type": "custom", "id": "1", "custom": {"name": "f", "input": "x"}}
    expected = render(FIRST_CALL, USER, calls("f", arguments='{"input": "x"}'), result("f", "1"))
    for call in older, said("assistant", None, tool_calls=[custom]):
        assert render(FIRST_CALL, USER, call, said("function", "1", name="f")) == expected
    assert render(ANY_ROLE, said("assistant", None, refusal="No.")) == "<assistant>No."


def test_names_are_shown_where_they_tell_speakers_apart(render):
    ann, bob = said("user", "a", name="Ann"), said("user", "b", name="Bob")
    assert render(ANY_ROLE, ann, ann) == "<user>a<user>a"
    assert render(ANY_ROLE, ann, bob) == "<user>Ann:\na<user>Bob:\nb"


def test_a_rewritten_chat_can_be_continued(render):
    messages = said("system", "a"), USER, said("assistant", "Well")
    flags = {"add_generation_prompt": False, "continue_final_message": True}
    assert render(TAKING_TURNS + "<end>", *messages, **flags) == "<user>a\nhi<assistant>Well"


@pytest.mark.parametrize(
    ("template", "message", "place"),
    [
        (FOUR_ROLES, said("critic", "Too long."), "messages[1]"),
        ("{{ messages[-1].content }}", said("assistant", "Hello."), "messages[0]"),
        (ANY_ROLE, said("assistant", None, audio={"id": "1"}), "messages[1].audio"),
    ],
)
def test_what_cant_be_shown_is_refused_by_name(render, template, message, place):
    with pytest.raises(VLLMValidationError) as caught:
        render(template, USER, message)
    assert caught.value.parameter == place and str(caught.value).startswith(place)


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_each_word_of_any_chat_is_in_the_prompt_once(render, template):
    rng = random.Random(0)
    for _ in range(60):
        numbers = itertools.count()

        def word(numbers=numbers):
            return f"w{next(numbers)}w"

        messages = []
        for role in rng.choices(["system", "developer", "user", "assistant", "calls"], k=5):
            if role != "calls":
                parts = [{"type": "text", "text": word()} for _ in range(rng.randint(1, 2))]
                messages.append(said(role, parts))
                continue
            names = rng.sample("fgh", rng.randint(1, 3))
            messages.append(calls(*names, content=word() if rng.random() < 0.5 else None))
            for call in messages[-1]["tool_calls"]:
                call["function"]["arguments"] = json.dumps({"a": word()})[: rng.choice([-1, None])]
            messages += [result(x, word()) for x in rng.sample(names, rng.randint(0, len(names)))]
        tools = [tool(word()) for _ in range(rng.randint(0, 3))]
        documents = [{"text": word()} for _ in range(rng.randint(0, 1))]
        prompt = render(template, *messages, tools=tools, documents=documents)
        assert all(prompt.count(f"w{n}w") == 1 for n in range(next(numbers))), (messages, prompt)
