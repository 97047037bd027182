"""Random grammars as data, their GBNF, and a plain recognizer.

An expression is a literal string, or a tuple that starts with "set", "rule", "seq", "or" or "rep".
"""

ALPHABET = "ab( éè"


def random_grammar(rng):
    names = ["root", "x", "y-1"][: rng.randint(1, 3)]

    def expression(depth):
        kind = rng.choice(["text", "set", "rule", *["seq", "seq", "or", "rep"] * bool(depth)])
        if kind == "text":
            return "".join(rng.choices(ALPHABET, k=rng.choice([0, 1, 1, 2, 3])))
        if kind == "set":
            return kind, "".join(rng.sample(ALPHABET, rng.randint(1, 3))), rng.random() < 0.15
        if kind == "rule":
            return kind, rng.choice(names)
        if kind == "rep":
            counts = rng.choice([(0, None), (1, None), (0, 1), (2, 3), (2, None), (2, 2)])
            return kind, expression(depth - 1), *counts
        return kind, *(expression(depth - 1) for _ in range(rng.randint(2, 3)))

    def ending():
        return "rep", ("set", rng.choice(ALPHABET), False), rng.randrange(2), rng.choice([1, None])

    return {name: ("or", ending(), ("seq", expression(2), expression(2))) for name in names}


def gbnf(rules):
    def spell(expression):
        match expression:
            case str():
                return f'"{expression}"'
            case "set", members, negated:
                return f"[{'^' * negated}{members}]"
            case "rule", name:
                return name
            case "rep", body, least, most:
                marks = {(0, None): "*", (1, None): "+", (0, 1): "?"}
                return spell(body) + marks.get((least, most), f"{{{least},{most or ''}}}")
            case kind, *items:
                return f"({(' | ' if kind == 'or' else ' ').join(map(spell, items))})"

    return "".join(f"{name} ::= {spell(body)}\n" for name, body in rules.items())


def recognizes(rules, text):
    """Grows the set of places where each rule can end, from each start, until none grows."""
    known = {(name, start): set() for name in rules for start in range(len(text) + 1)}

    def ends(expression, starts):
        match expression:
            case str():
                return {at + len(expression) for at in starts if text.startswith(expression, at)}
            case "set", members, negated:
                return {
                    at + 1 for at in starts if at < len(text) and (text[at] in members) != negated
                }
            case "rule", name:
                return {end for at in starts for end in known[name, at]}
            case "or", *items:
                return {end for item in items for end in ends(item, starts)}
            case "seq", *items:
                for item in items:
                    starts = ends(item, starts)
                return starts
            case "rep", body, least, most:
                found = starts = ends(("seq", *[body] * least), starts)
                for _ in range(len(text) if most is None else most - least):
                    starts = ends(body, starts) - found
                    found = found | starts
                return found

    while known != (grown := {(name, at): ends(rules[name], {at}) for name, at in known}):
        known = grown
    return len(text) in known["root", 0]


def derive(rng, rules, expression=("rule", "root"), depth=0):
    """A text of the language."""
    match expression:
        case str():
            return expression
        case "set", members, negated:
            return rng.choice([c for c in ALPHABET if (c in members) != negated])
        case "rule", name:
            return derive(
                rng, rules, rules[name][1 if depth > 2 or rng.random() < 0.2 else 2], depth + 1
            )
        case "or", *items:
            items = [rng.choice(items)]
        case "rep", body, least, most:
            items = [body] * rng.randint(least, most or least + 2)
        case "seq", *items:
            pass
    return "".join(derive(rng, rules, item, depth) for item in items)
