"""Our own parsers pass the suites for parsers, and faulty ones fail them."""

import json

import pytest

from vllm.api.parsers import (
    REASONING_PARSERS,
    TOOL_PARSERS,
    ReasoningParser,
    ToolParser,
    read_call,
)
from vllm.testing import ReasoningParserSuite, ToolParserSuite


def objects(calls):
    return [json.dumps({"name": name, "arguments": values}) for name, values in calls]


class TestHermes(ToolParserSuite):
    parser = "hermes"

    def write(self, calls):
        return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects(calls))


class TestMistral(ToolParserSuite):
    parser = "mistral"

    def write(self, calls):
        return f"[TOOL_CALLS][{', '.join(objects(calls))}]"


class TestLlama(ToolParserSuite):
    parser = "llama3_json"

    def write(self, calls):
        return "; ".join(objects(calls))


class TestPythonic(ToolParserSuite):
    parser = "pythonic"

    def write(self, calls):
        def call(name, values):
            return f"{name}({', '.join(f'{key}={value!r}' for key, value in values.items())})"

        return f"[{', '.join(call(*each) for each in calls)}]"


class TestThink(ReasoningParserSuite):
    parser = "qwen3"


class StopsAfterOne(ToolParser):
    def read(self, text, reply):
        if (yield from text.until("<tool_call>", reply.content)):
            yield from read_call(text, reply)
            yield from text.until("</tool_call>", reply.content)


class EndsEveryCall(ToolParser):
    def read(self, text, reply):
        while (yield from text.until("<tool_call>", reply.content)):
            yield from read_call(text, reply)
            reply.end_call()


class SeeksItsEndInEachPiece(ReasoningParser):
    @classmethod
    def read(cls, text, reply, state):
        def split(piece):
            reasoning, _, answer = piece.partition(cls.end)
            reply.reasoning(reasoning)
            reply.content(answer)

        yield from text.accept(cls.start)
        yield from text.rest(split)


@pytest.mark.parametrize(
    ("registry", "parser", "suite", "test"),
    [
        (TOOL_PARSERS, StopsAfterOne, TestHermes, "test_several_calls"),
        (TOOL_PARSERS, EndsEveryCall, TestHermes, "test_a_reply_that_is_cut_off"),
        (REASONING_PARSERS, SeeksItsEndInEachPiece, TestThink, "test_reasoning_and_an_answer"),
    ],
)
def test_a_planted_fault(monkeypatch, registry, parser, suite, test):
    monkeypatch.setitem(registry._claims, suite.parser, [])
    registry.register(suite.parser, parser)
    with pytest.raises((AssertionError, json.JSONDecodeError)):
        getattr(suite(), test)()
