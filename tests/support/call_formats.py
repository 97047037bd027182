"""How each family's template writes calls, spelled out apart from the parsers' declarations."""

import json
import re

DSML, M3 = "\uff5cDSML\uff5c", "]<]minimax[>["


def raw(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def each(call, parameter=None, join="", around="{}", value=raw, **kinds):
    """A writer. `call` and `parameter` are format strings. With no `parameter`, there is JSON."""

    def arguments(values):
        if parameter is None:
            return json.dumps(values, ensure_ascii=False)
        return "".join(
            parameter.format(
                key=key, value=value(x), kind=kinds.get(type(x).__name__, kinds.get("other"))
            )
            for key, x in values.items()
        )

    def write(calls):
        written = (
            call.format(name=name, i=i, args=arguments(x)) for i, (name, x) in enumerate(calls)
        )
        return around.format(join.join(written))

    return write


def jinja(value):
    return str(value) if isinstance(value, bool | None) else raw(value)


def deepseek(text):
    return re.sub(r"<([a-z ]+)>", lambda m: f"<\uff5c{m[1]}\uff5c>".replace(" ", "\u2581"), text)


def dsml(section, space=""):
    tag = DSML + space
    return each(
        f'<{tag}invoke name="{{name}}">\n{{args}}</{tag}invoke>\n',
        f'<{tag}parameter name="{{key}}" string="{{kind}}">{{value}}</{tag}parameter>\n',
        around=f"<{tag}{section}>\n{{}}</{tag}{section}>",
        str="true",
        other="false",
    )


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(x)}" for key, x in sorted(value.items())) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def nested(value):
    if not isinstance(value, dict | list):
        return raw(value)
    members = value.items() if isinstance(value, dict) else (("item", x) for x in value)
    return "".join(f"{M3}<{key}>{nested(x)}{M3}</{key}>" for key, x in members)


def python(calls):
    def spelled(value):
        return raw(value) if isinstance(value, dict | list) else repr(value)

    written = (
        f"{name}({', '.join(f'{k}={spelled(x)}' for k, x in a.items())})" for name, a in calls
    )
    return f"[{', '.join(written)}]"


_OBJECT = '{{"name": "{name}", "arguments": {args}}}'
_FUNCTION = "<function={name}>\n{args}</function>"
_UNPADDED = "<parameter={key}>{value}</parameter>\n"
_PAIR = "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
_K3_KINDS = {
    "str": "string",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
    "NoneType": "null",
}

WRITERS = {
    "hermes": each(f"<tool_call>\n{_OBJECT}\n</tool_call>", join="\n"),
    "internlm": each(
        '<|action_start|><|plugin|>\n{{"name": "{name}", "parameters": {args}}}<|action_end|>'
    ),
    "nemotron_json": each(_OBJECT, join=", ", around="<TOOLCALL>[{}]</TOOLCALL>"),
    "llama3_json": each(_OBJECT.replace("arguments", "parameters"), join="; "),
    "mistral": each(
        _OBJECT[:-2] + ', "id": "abcdefgh{i}"}}', join=", ", around="[TOOL_CALLS] [{}]"
    ),
    "kimi_k2": each(
        "<|tool_call_begin|>functions.{name}:{i}<|tool_call_argument_begin|>{args}<|tool_call_end|>",
        around="<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
    ),
    "deepseek_v3": each(
        deepseek("<tool call begin>function<tool sep>{name}\n```json\n{args}\n```<tool call end>"),
        join="\n",
        around=deepseek("<tool calls begin>{}<tool calls end>"),
    ),
    "deepseek_v31": each(
        deepseek("<tool call begin>{name}<tool sep>{args}<tool call end>"),
        around=deepseek("<tool calls begin>{}<tool calls end>"),
    ),
    "deepseek_v32": dsml("function_calls"),
    "deepseek_v4": dsml("tool_calls"),
    "deepseek_v41": dsml("calls", space=" "),
    "qwen3_coder": each(
        f"<tool_call>\n{_FUNCTION}\n</tool_call>",
        "<parameter={key}>\n{value}\n</parameter>\n",
        "\n",
        value=jinja,
    ),
    "mimo": each(f"<tool_call>{_FUNCTION}</tool_call>", _UNPADDED),
    "seed_oss": each(
        f"<seed:tool_call>\n{_FUNCTION}\n</seed:tool_call>", _UNPADDED, "\n", value=jinja
    ),
    "glm45": each("<tool_call>{name}\n{args}</tool_call>", _PAIR, "\n"),
    "glm47": each("<tool_call>{name}{args}</tool_call>", _PAIR.replace("\n", "")),
    "hy_v3": each(
        "<tool_call>{name}<tool_sep>\n{args}</tool_call>\n",
        _PAIR,
        around="<tool_calls>\n{}</tool_calls>",
    ),
    "minimax_m2": each(
        '<invoke name="{name}">\n{args}</invoke>\n',
        '<parameter name="{key}">{value}</parameter>\n',
        around="<minimax:tool_call>\n{}</minimax:tool_call>",
    ),
    "minimax_m3": each(
        f'{M3}<invoke name="{{name}}">{{args}}{M3}</invoke>\n',
        f"{M3}<{{key}}>{{value}}{M3}</{{key}}>",
        around=f"{M3}<tool_call>\n{{}}{M3}</tool_call>",
        value=nested,
    ),
    "gemma4": lambda calls: "".join(
        f"<|tool_call>call:{name}{gemma(x)}<tool_call|>" for name, x in calls
    ),
    "pythonic": python,
    "lfm2": lambda calls: f"<|tool_call_start|>{python(calls)}<|tool_call_end|>",
    "openai": each(
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{args}",
        join="<|end|><|start|>assistant",
    ),
    "muse": each(
        ' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n{args}'
        "</atem:invoke>\n</atem:function_calls>",
        '<atem:parameter name="{key}">{value}</atem:parameter>\n',
        join="<|eom|><|start|>assistant",
    ),
    "inkling": each(
        '<|message_model|>{name}<|content_invoke_tool_json|>{{"name":"{name}","args":{args}}}<|end_message|>'
    ),
    "kimi_k3": each(
        '<|open|>call tool="{name}" index="{i}"<|sep|>{args}<|close|>call<|sep|>',
        '<|open|>argument key="{key}" type="{kind}"<|sep|>{value}<|close|>argument<|sep|>',
        around="<|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>{}"
        "<|close|>tools<|sep|><|close|>message<|sep|>",
        other="number",
        **_K3_KINDS,
    ),
}
PROMPTS = {"openai": "<|start|>assistant", "muse": "<|start|>assistant"}  # Their ends.

_PLACE = {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}}
PARAMETERS = {
    "get": {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "days": {"type": "integer", "minimum": 0, "maximum": 30},
            "unit": {"enum": ["C", "F", None]},
            "on": {"type": "boolean"},
            "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
            "place": {"$ref": "#/$defs/Place"},
        },
        "required": ["text", "days"],
        "$defs": {"Place": _PLACE},
    },
    "get_all": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": k, "parameters": x}} for k, x in PARAMETERS.items()
]


def random_calls(rng, count=2):
    """Their strings look like other types, and like markup, but hold no format's closing tag."""

    def text():
        marks = [
            "3",
            "true",
            "null",
            "{}",
            '"',
            "'",
            "\\",
            "\n",
            " ",
            "é",
            "<",
            "</",
            "<b>",
            ",",
            "}",
            "]",
        ]
        return "".join(rng.choices(marks, k=rng.randrange(4)))

    def arguments():
        values = {"unit": rng.choice(["C", None]), "on": rng.random() < 0.5, "zip": "007"}
        values["place"] = {"tags": [text() for _ in range(rng.randrange(3))]}
        chosen = [
            *rng.sample(list(values.items()), rng.randrange(5)),
            ("text", text()),
            ("days", rng.randrange(31)),
        ]
        return dict(rng.sample(chosen, len(chosen)))

    return [("get", arguments()) if rng.random() < 0.8 else ("get_all", {}) for _ in range(count)]
