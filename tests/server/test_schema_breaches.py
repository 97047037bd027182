"""On every API, an answer that breaks its schema ends with an error that names the keyword."""

import pytest

from support.servers import CHAT, COMPLETIONS, HELLO

TWINS = {"type": "array", "items": {"const": []}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
SCHEMA = {"type": "object", "properties": {"a": TWINS}, "required": ["a"]}
FORMAT = {"type": "json_schema", "name": "n", "schema": SCHEMA}
FUNCTION = {"name": "f", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
TALK = {"messages": HELLO, "max_tokens": 4000}
ASK = {"input": "hello", "max_output_tokens": 4000}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "a", "max_tokens": 4000, "structured_outputs": {"json": SCHEMA}}),
        (CHAT, TALK | {"response_format": {"type": "json_schema", "json_schema": FORMAT}}),
        (CHAT, TALK | {"tools": [TOOL], "tool_choice": TOOL}),
        (CHAT, TALK | {"tools": [TOOL], **ONE_CALL}),
        ("/v1/responses", ASK | {"text": {"format": FORMAT}}),
        ("/v1/responses", ASK | {"tools": [{"type": "function", **FUNCTION}], **ONE_CALL}),
        ("/v1/messages", TALK | {"output_config": {"format": FORMAT}}),
        (
            "/v1/messages",
            TALK
            | {"tools": [{"name": "f", "input_schema": SCHEMA}]}
            | {"tool_choice": {"type": "tool", "name": "f"}},
        ),
    ],
)
def test_a_breach(server, path, body, stream):
    response = server.post(path, body | {"temperature": 0, "stream": stream})
    assert response.status_code == (200 if stream else 400), response.text
    assert "breaks the schema's 'uniqueItems'" in response.text
    endings = ('"finish_reason":"', '"stop_reason":"', "response.completed")
    assert not any(ending in response.text for ending in endings)
