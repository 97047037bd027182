"""A GBNF grammar's masks allow its language, and nothing else."""

import random

import pytest

from support import gbnf
from support.constraints import accepts
from support.engines import encode

SUMS = 'root ::= (num "=" num "\\n")+\nnum ::= [0-9]+ [ \\n]* | "(" num ")"'


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (SUMS, "1=2\n(3 )=4\n\n", "1=2"),
        ('root ::= [a-z]+ tail\ntail ::= "s" | "a" tail "!"', "dogaas!!", "dogas!!"),
        ('root ::= "ab" x | "a" "bc" root\nx ::= "d" | "(" x ")"', "abcab(d)", "abc"),
        ('root ::= "a" "é"* x\nx ::= "è" | "(" x ")"', "aéè", "aé"),
        ('root ::= 1st\n1st ::= "a"\n1st ::= "b"', "b", "a"),
        ('root ::= [z-a0] "x"{2}{2}', "0xxxx", "axxxx"),
    ],
)
def test_a_text_is_never_cut_into_terminals(llm, grammar, good, bad):
    assert accepts(llm, good, grammar=grammar) and not accepts(llm, bad, grammar=grammar)


def test_tokens_by_name_and_by_id(llm):
    (a,) = encode(llm, "a")
    grammar = f'root ::= <[{a}]> "-" !<|end|>* <|end|> "b"'
    assert accepts(llm, "a-any text<|end|>b", grammar=grammar)
    assert not any(accepts(llm, x, grammar=grammar) for x in ("a-text", "a-<|end|><|end|>b"))
    grammar = f'root ::= [x-z]* <[0,{a}-{a + 1}]> "!"'
    assert accepts(llm, "zzb!", grammar=grammar) and not accepts(llm, "zzc!", grammar=grammar)


def test_a_list_that_recurses_to_the_right_has_no_limit(masks):
    grammar = 'root ::= item ("," root)?\nitem ::= "a" | "(" root ")"'
    assert masks.accepts("a," * 2100 + "a", grammar=grammar)


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 2000), marks=pytest.mark.thorough)]
)
def test_random_grammars(masks, seeds):
    verdicts = []
    for seed in seeds:
        rng = random.Random(seed)
        rules = gbnf.random_grammar(rng)
        grammar = gbnf.gbnf(rules)
        texts = [gbnf.derive(rng, rules) for _ in range(8)]
        assert all(masks.accepts(x, grammar=grammar) for x in texts if len(x) < 60), (seed, texts)
        for text in (text for text in texts if len(text) < 10):
            at = rng.randint(0, len(text))
            near = text[:at] + rng.choice(gbnf.ALPHABET) + text[at + rng.randrange(2) :]
            verdicts.append(gbnf.recognizes(rules, near))
            assert masks.accepts(near, grammar=grammar) == verdicts[-1], (seed, grammar, near)
        text = masks.wander(rng, most_tokens=6, grammar=grammar)
        assert text is None or gbnf.recognizes(rules, text), (seed, grammar, text)
    assert 0.1 < sum(verdicts) / len(verdicts) < 0.9
