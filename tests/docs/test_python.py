"""Each Python example in the manual runs."""

import re

import pytest

from support.engines import SMOL
from support.manual import PAGES, ROOT, blocks, shrunk
from support.vision import picture

# By page and place, a pattern for what it prints. SmolLM2-135M is real, and other models are tiny.
QUICK = {
    ("library", 0): "The capital of France is Paris.",
    ("library", 1): " Paris",
    ("structured-output", 0): "capital='Paris'",
    ("tools", 0): "weather {[^}]*Oslo",
}
SLOW = {
    ("README", 0): r"\S",
    ("library", 2): r"(.+)\n\1.",  # Each output has the text so far.
    ("beam-search", 0): r"(-\d.* The capital of France is[^$]*){4}",
    ("embeddings", 0): r"^\d+\n(-?[01]\.\d+\n){2}$",
    ("long-context", 0): "^$",
    ("lora", 0): "^$",
    ("speculation", 0): r"\S",
    ("training", 0): r"\S",
    ("vision", 0): r"\S",
    ("vision", 1): r"\S",
}
EXCERPTS = {  # Of files that tests/kit/test_packages.py installs and tests.
    ("plugins", 1): "examples/recurrent/src/vllm_example_recurrent/__init__.py",
    ("plugins", 2): "examples/platform/src/vllm_example_platform/__init__.py",
    ("plugins", 4): "examples/model/tests/test_*.py",
}
ELSEWHERE = {
    *[("apis", 0), ("apis", 1)],  # tests/server/test_real_model.py
    ("training", 1),  # tests/server/test_training_routes.py
    *[("speech", 0), ("speech", 1)],  # tests/speech/test_real_weights.py
    ("tools", 1),  # tests/parsers/test_plan.py
    *[("serving", 0), ("plugins", 3)],  # test_commands.py
    ("plugins", 0),  # tests/kit/test_packages.py
}


def test_no_example_is_left_out():
    found = {(page, i) for page in PAGES for i, _ in enumerate(blocks(page, "python"))}
    assert found == {*QUICK, *SLOW, *EXCERPTS, *ELSEWHERE}


@pytest.mark.parametrize(
    ("page", "index"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_an_example(capsys, monkeypatch, tmp_path, page, index):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["photo.jpg", "before.jpg", "after.jpg"]):
        picture(40, 30, seed).save(name)
    code, names = shrunk(blocks(page, "python")[index], keep=[SMOL]), {}
    capsys.readouterr()
    exec(code, names)
    if "llm" in names:
        names["llm"].close()
    assert re.search((QUICK | SLOW)[page, index], capsys.readouterr().out)


@pytest.mark.parametrize(("page", "index"), EXCERPTS)
def test_an_excerpt_is_what_its_file_says(page, index):
    [source] = ROOT.glob(EXCERPTS[page, index])
    assert blocks(page, "python")[index] in source.read_text()
