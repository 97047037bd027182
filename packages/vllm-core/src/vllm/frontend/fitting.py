"""Makes sure that a template shows all of a chat, since most drop in silence what they don't know.

The template is first given the chat's outline, in which a short mark stands for each text. Chats
of one shape have one outline, so the verdict is usually cached. If a mark is missing, the chat is
rewritten in the ways that this template is found to need.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from vllm.exceptions import VLLMValidationError
from vllm.frontend import rewrites
from vllm.frontend.rewrites import Chat, Rewrite
from vllm.frontend.turns import Turn, text_part, with_content_as
from vllm.types.conversation import Message

_MARK = "90817"  # Then seven more digits, which no filter of a template's changes.
_MARKS = re.compile(_MARK + r"\d{7}")
_CACHED_CHARS = 2**14

_AS_TEXT = rewrites.calls_as_text, rewrites.results_as_user
# Trial chats, and the remedies to try in turn if the template loses part of one. A letter is a
# message: system, developer, user, assistant or tool. `c` is a call, `p` two calls at once, `b`
# both text and a call, and `n` a user with a name. `T` adds tools, and `D` documents.
_TRIALS: list[tuple[str, list[tuple[Rewrite, ...]]]] = [
    ("uuaau", [(rewrites.merge_turns,)]),
    ("au", [(rewrites.user_speaks_first,)]),
    ("suau", [(rewrites.system_as_user,)]),
    ("ssu", [(rewrites.one_opening_system,)]),
    ("suasu suaus", [(rewrites.later_system_as_user,)]),
    ("du sdu uadu", [(rewrites.developer_as_system,)]),
    ("nan", [(rewrites.names_as_text,)]),
    ("uD suD", [(rewrites.documents_as_text,)]),
    ("uT suT", [(rewrites.tools_as_text,)]),
    (
        "uctT uctauT",
        [
            (rewrites.short_call_ids,),
            (rewrites.arguments_as_json,),
            (rewrites.calls_as_text,),
            _AS_TEXT,
        ],
    ),
    ("upttT", [(rewrites.one_call_a_turn,), _AS_TEXT]),
    ("ubtT ubtauT", [(rewrites.text_before_calls,), (rewrites.text_after_calls,), _AS_TEXT]),
    ("uctuT ucuT", [(rewrites.answer_after_calls,)]),
]
# The last resort: a user and an assistant who take turns.
_PLAIN = frozenset(
    {
        *_AS_TEXT,
        rewrites.names_as_text,
        rewrites.documents_as_text,
        rewrites.tools_as_text,
        rewrites.system_as_user,
        rewrites.merge_turns,
        rewrites.user_speaks_first,
        rewrites.join_texts,
    }
)


class Template(NamedTuple):
    text: str
    as_parts: bool
    special_tokens: tuple[tuple[str, str], ...]

    def lost(self, outline: Chat, marks: int, variables: Mapping[str, Any]) -> list[int] | None:
        """The numbers of the marks that it doesn't show, or None if it raises."""
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            [prompt], _ = render_jinja_template(
                [with_content_as(outline.messages, self.as_parts, {})],
                tools=list(outline.tools) or None,
                documents=list(outline.documents) or None,
                chat_template=self.text,
                **dict(self.special_tokens) | dict(variables),
            )
        except Exception:  # A template is a program, and may raise anything.
            return None
        shown = {int(mark[len(_MARK) :]) for mark in _MARKS.findall(prompt)}
        return [number for number in range(marks) if number not in shown]


def fit(
    chat: Chat, sources: Sequence[Message], template: Template, variables: Mapping[str, Any]
) -> Chat:
    """`chat`, in a form of which the template shows everything. Or an error names what is lost.

    `sources` are the messages that its turns were made from.
    """
    if any(x["role"] == "developer" for x in chat.messages) and not _knows_developer(template.text):
        chat = rewrites.developer_as_system(chat)
    outline = _Outline(chat, sources)
    shape = json.dumps(
        [vars(outline.chat), len(outline.places), variables], default=str, skipkeys=True
    )
    verdict = _verdict if len(shape) <= _CACHED_CHARS else _verdict.__wrapped__
    needed, lost = verdict(template, shape)
    if lost is not None:
        place, what = outline.places[lost]
        raise VLLMValidationError(
            f"{place} would be left out of the prompt: the chat template doesn't show {what}. "
            "Remove it, or use another chat_template (--chat-template).",
            parameter=place,
        )
    return _rewritten(chat, needed)


@lru_cache(maxsize=512)
def _verdict(template: Template, shape: str) -> tuple[Collection[Rewrite], int | None]:
    """The rewrites that a chat of this shape needs, or else a mark that is lost in spite of any."""
    fields, marks, variables = json.loads(shape)
    outline = Chat(**fields)
    if (as_given := template.lost(outline, marks, variables)) == []:
        return (), None
    lost = as_given
    for needed in _remedies(template), _PLAIN:
        if (left := template.lost(_rewritten(outline, needed), marks, variables)) == []:
            return needed, None
        if left and (not lost or len(left) < len(lost)):
            lost = left
    # If the template raises, its own words say best what is wrong.
    return (), lost[0] if lost and as_given else None


@lru_cache(maxsize=16)
def _remedies(template: Template) -> frozenset[Rewrite]:
    def passes(trials: list[_Outline], needed: Collection[Rewrite]) -> bool:
        variables = {"add_generation_prompt": True}
        return all(
            template.lost(_rewritten(trial.chat, needed), len(trial.places), variables) == []
            for trial in trials
        )

    chosen: frozenset[Rewrite] = frozenset({rewrites.join_texts})
    for spellings, remedies in _TRIALS:
        trials = [_Outline(_trial(letters)) for letters in spellings.split()]
        options = (chosen.union(remedy) for remedy in [(), *remedies])
        chosen = next((option for option in options if passes(trials, option)), chosen)
    return chosen


@lru_cache(maxsize=16)
def _knows_developer(template: str) -> bool:
    """Many templates would print any role's name, though their models have never seen it."""
    return re.search(r"""["']developer["']""", template) is not None


def _rewritten(chat: Chat, needed: Collection[Rewrite]) -> Chat:
    for rewrite in rewrites.ORDER if needed else ():
        chat = rewrite(chat) if rewrite in needed else chat
    return chat


class _Outline:
    """A chat with marks for its texts, and only as much else as templates go by."""

    def __init__(self, chat: Chat, sources: Iterable[Message | None] = repeat(None)) -> None:
        self.places: list[tuple[str, str]] = []  # Of each mark: its field, and what that is.
        self._ids: dict[str, int] = {}
        self._named = rewrites.roles_with_several_names(chat.messages)
        self.chat = Chat(
            list(map(self._message, chat.messages, sources)),
            [self._tool() for _ in chat.tools[:2]],
            [self._document(document) for document in chat.documents],
        )

    def _mark(self, place: str, what: str) -> str:
        self.places.append((place, what))
        return f"{_MARK}{len(self.places) - 1:07}"

    def _message(self, message: Turn, source: Message | None) -> Turn:
        role, place = message["role"], source.field if source else ""
        what = f"a message of the role {role!r:.50} there"
        content = [
            text_part(self._mark(place, what)) if part.get("text", "").strip() else part
            for part in message["content"]
        ]
        outline = {"role": role, "content": content} | self._id(message, "tool_call_id")
        if "name" in message:
            outline["name"] = self._mark(place, "its name") if role in self._named else "name"
        if "reasoning" in message:  # A template decides which turns' reasoning its model sees.
            outline["reasoning"] = outline["reasoning_content"] = "reasoning"
        if calls := message.get("tool_calls"):
            places = [call.field for call in source.tool_calls] if source else repeat("")
            outline["tool_calls"] = list(map(self._call, places, calls))
        return outline

    def _call(self, place: str, call: Turn) -> Turn:
        name, value = self._mark(place, "a call there"), self._mark(place, "a call's arguments")
        function = {"name": name, "arguments": {"key": value}}
        return {"type": "function", "function": function} | self._id(call, "id")

    def _id(self, holder: Turn, key: str) -> Turn:
        """Templates match ids, and check their lengths."""
        if (given := holder.get(key)) is None:
            return {}
        number = self._ids.setdefault(given, len(self._ids))
        return {key: str(number).rjust(min(len(given), 16), "x")}

    def _tool(self) -> Turn:
        key = {"type": "string", "description": "A key."}
        parameters = {"type": "object", "properties": {"key": key}, "required": ["key"]}
        name = self._mark("tools", "tools")
        function = {"name": name, "description": "A tool.", "parameters": parameters}
        return {"type": "function", "function": function}

    def _document(self, document: Mapping[str, Any]) -> Turn:
        """Its longest field is its text, whatever that is called."""
        longest = max(document, key=lambda key: len(str(document[key])), default=None)
        return {
            key: self._mark("documents", "documents") if key == longest else "a" for key in document
        }


def _trial(letters: str) -> Chat:
    roles = {"s": "system", "d": "developer", "u": "user", "n": "user", "t": "tool"}
    messages: list[Turn] = []
    open_ids: list[str] = []
    for index, letter in enumerate(letters.rstrip("TD")):
        content = [] if letter in "cp" else [text_part("text")]
        message: Turn = {"role": roles.get(letter, "assistant"), "content": content}
        if letter in "cpb":
            open_ids = [f"call_of_a_trial_{x}" for x in range(1 + (letter == "p"))]
            message["tool_calls"] = [{"id": id} for id in open_ids]
        elif letter == "t":
            message["tool_call_id"] = open_ids.pop(0)
        elif letter == "n":
            message["name"] = f"user{index}"
        messages.append(message)
    documents = [{"title": "a", "text": "text"}] * letters.count("D")
    return Chat(messages, [{}] * letters.count("T"), documents)
