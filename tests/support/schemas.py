"""Random schemas, each with a maker of values that often fit it and often just miss."""

import json
import math

NUMBERS = [0, 1, 7, 10, 99, 100, 255, 0.5, 0.95, 0.05, 1.25, 99.99, 1e-7, 2.5e-12, 1e21, 1.5e300]
NUMBERS += [2**53 + 1, 2**63 - 1, 2**64, 1234567890123456789]
LETTERS = 'ab0 Z_-./"\\<\n\t\x00\x7fé北🦊'
KEYS = ["a", "ab", "b", "x1", "é", 'q"', "a/b", ""]
SCALARS = [None, True, False, "", "a", "Renée", "Renate", "🦊", "a\nb", *NUMBERS]
FORMATS = {
    "date": ["2024-02-29", "2023-02-29", "2000-02-29", "1900-02-29", "2023-04-31", "0000-01-01"],
    "ipv4": ["1.2.3.4", "255.0.0.256", "01.2.3.4"],
    "ipv6": ["::", "::ffff:1.2.3.4", "1:2:3:4:5:6:7::", "1::2::3", "1:2:3:4:5:6:7:8:9"],
    "uuid": ["123e4567-e89b-42d3-a456-426614174000", "123e4567"],
}
# They mean the same to Python and to ECMAScript.
ATOMS = ["a", "b", "é", "🦊", "[ab]", "[^a]", "[0-9]", r"\.", '"', r"\\", "[à-龥]", r"[\s\S]", "/"]


def case(rng, depth=2):
    """A schema, and a function that returns a value."""
    kinds = [_number, _number, _string, _enum, _format]
    if depth:
        kinds += [_array, _array, _object, _object, _object, _combined, _combined]
    return rng.choice(kinds)(rng, depth - 1)


def written(rng, value):
    """`value` as one of JSON's usual writers has it."""
    layouts = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}]
    text = json.dumps(value, ensure_ascii=rng.random() < 0.5, **rng.choice(layouts))
    return text.replace("/", "\\/").replace("\n", "\r\n") if rng.random() < 0.2 else text


def _some(rng, **keywords):
    return {key: value for key, value in keywords.items() if rng.random() < 0.4}


def _number(rng, _):
    low, high = sorted(rng.choice(NUMBERS) * rng.choice([1, 1, -1]) for _ in range(2))
    whole = rng.random() < 0.4
    schema = {"type": "integer" if whole else "number"}
    for bound, keywords in (
        (low, ["minimum", "exclusiveMinimum"]),
        (high, ["maximum", "exclusiveMaximum"]),
    ):
        if rng.random() < 0.75:
            schema[rng.choice(keywords)] = bound
    if step := rng.random() < 0.2 and max(-low, high) < 1000 and rng.choice([2, 7, 0.5, 0.25, 2.5]):
        schema |= {"multipleOf": step, "minimum": low, "maximum": high}

    def value():
        near = rng.choice([low, high, rng.uniform(low, high), rng.choice(NUMBERS)])
        if step:
            return (int if whole else float)(
                round(near % 1000 / step) * step + rng.choice([0, 0, 1])
            )
        if whole or rng.random() < 0.2:
            return int(near) + rng.choice([-1, 0, 0, 1])
        beside = math.nextafter(near, rng.choice([-math.inf, math.inf]))
        return rng.choice([near, float(near), beside, float(f"{near:.{rng.randrange(1, 4)}g}")])

    return schema, value


def pattern(rng, depth=2):
    items = []
    for _ in range(rng.randint(1, 3)):
        if depth and rng.random() < 0.3:
            opening = rng.choice(["(", "(?:", "(?=", "(?!"])
            repeat = rng.choice(["", "", "?", "*"]) if opening in ("(", "(?:") else ""
            opening += rng.choice(ATOMS) if repeat else ""
            items.append(f"{opening}{pattern(rng, depth - 1)}){repeat}")
        else:
            items.append(rng.choice(ATOMS) + rng.choice(["", "", "?", "*", "+", "{1,2}", "*?"]))
    text = "^" * (rng.random() < 0.3 * depth) + "".join(items) + "$" * (rng.random() < 0.3)
    return f"{text}|{pattern(rng, depth - 1)}" if depth and rng.random() < 0.2 else text


def _text(rng):
    text = "".join(rng.choices(rng.choice([LETTERS, "ab", "ab0é🦊"]), k=rng.randrange(5)))
    return text.rstrip("\n")  # Python's "$" also matches before a last newline.


def _string(rng, _):
    lengths = _some(rng, minLength=rng.randrange(3), maxLength=rng.randrange(2, 5))
    patterns = {"pattern": pattern(rng)} if rng.random() < 0.6 else {}
    return {"type": "string", **lengths, **patterns}, lambda: _text(rng)


def _format(rng, _):
    name = rng.choice(list(FORMATS))
    return {"type": "string", "format": name}, lambda: rng.choice(FORMATS[name])


def _enum(rng, _):
    options = rng.sample([*SCALARS, [1, "é"], {"a": 2**63 - 1, "b": []}], 4)
    schema = {"enum": options[:3]} if rng.random() < 0.7 else {"const": options[0]}
    if rng.random() < 0.3:
        schema |= _some(rng, type=["string", "number"], maximum=100, minLength=2)
    return schema, lambda: rng.choice(options)


def _array(rng, depth):
    item, make = case(rng, depth)
    leading = [case(rng, depth) for _ in range(rng.choice([0, 0, 1, 2]))]
    schema = {"type": "array", "items": item if rng.random() < 0.9 else False}
    schema |= _some(rng, minItems=rng.randrange(3), maxItems=rng.randrange(1, 4), uniqueItems=True)
    if leading:
        schema["prefixItems"] = [each for each, _ in leading]
    makers = [each for _, each in leading] + [make] * 4
    return schema, lambda: [each() for each in makers[: rng.randrange(5)]]


def _object(rng, depth):
    members = {key: case(rng, depth) for key in rng.sample(KEYS, rng.randrange(4))}
    required = [key for key in members if rng.random() < 0.4]
    other, make_other = case(rng, 0)
    schema = {"type": "object", "properties": {key: each for key, (each, _) in members.items()}}
    schema |= {"required": required, "additionalProperties": rng.choice([False, other, other])}
    names = rng.choice([{"enum": KEYS[:5]}, {"maxLength": 1}, {"pattern": "^[ab]"}])
    if rng.random() < 0.5:
        schema |= _some(
            rng,
            minProperties=rng.randrange(3),
            maxProperties=rng.randrange(1, 4),
            propertyNames=names,
            patternProperties={"^a": {"type": ["number", "string"]}},
            dependentRequired={"a": ["b"]},
        )

    def value():
        keys = [key for key in members if rng.random() < (0.95 if key in required else 0.6)]
        late = [key for key in keys if key not in required and rng.random() < 0.4]
        others = [key for key in rng.sample(KEYS, rng.choice([0, 0, 1, 2])) if key not in members]
        keys = [key for key in keys if key not in late] + rng.sample(
            late + others, len(late + others)
        )
        return {key: members[key][1]() if key in members else make_other() for key in keys}

    return schema, value


def _combined(rng, depth):
    keyword = rng.choice(["anyOf", "anyOf", "oneOf", "allOf", "not", "if"])
    first, make_first = case(rng, depth)
    second, make_second = case(rng, 0)
    if keyword == "allOf":
        second, make_second = _some(rng, minimum=1, maxLength=2, maxItems=2), make_first
    schema = {keyword: [first, second]}
    if keyword == "not":
        schema = {"allOf": [first], "not": second}
    elif keyword == "if":
        schema = {"anyOf": [first, second], "if": {"type": "number"}, "then": {"minimum": 1}}

    def value():  # The oracle takes 1.0 for an integer, which the masks write only as 1.
        made = rng.choice([make_first, make_second])()
        return int(made) if isinstance(made, float) and made.is_integer() else made

    return schema, value
