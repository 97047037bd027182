"""What reads a command line, a config file and a batch's files."""

import json
from contextlib import closing, suppress

import pytest

from support import fuzzing
from vllm import EngineArgs
from vllm.config.parser import FlexibleArgumentParser
from vllm.exceptions import VLLMValidationError
from vllm_serve.adapters import parse_modules
from vllm_serve.batch.files import read_lines
from vllm_serve.batch.results import BatchJob, Results
from vllm_serve.batch.settings import BatchSettings
from vllm_serve.commands import serve
from vllm_serve.options import ServiceOptions

CONFIG = b"""model: a
api-key: [0123, b]
max-model-len: 4K
middleware: [a.b]
enable-prefix-caching: no
hf-overrides: {a: 1e6, b: [2020-01-01]}
"""
YAML = [
    *b"\n : - [ ] { } , ? &a *a <<: ! !!set !!binary !!int !!bool # | ' \" \xff \0 --- ~".split(
        b" "
    ),
    b" ",
]
WORDS = "a --max_model_len=4.5k --hf-overrides.a.b 1 --hf-overrides.c=[1] --api-key a b --port 1"


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def parser():
    class Parser(FlexibleArgumentParser):
        def error(self, message):  # Without its usage, which takes long to lay out.
            raise Refused(message)

    serve.add_arguments(parser := Parser(add_help=False))
    return parser


def test_damaged_config_files(runs, parser, tmp_path):
    read = 0
    for rng in runs(400):
        (tmp_path / "c.yaml").write_bytes(fuzzing.damaged_text(rng, CONFIG, YAML))
        with suppress(Refused):
            assert parser.parse_args(["--config", str(tmp_path / "c.yaml"), "--port=1"]).port == 1
            read += 1
    assert read > 20


def test_damaged_command_lines(runs, parser):
    for rng in runs(1000):
        words = fuzzing.damaged_text(
            rng, WORDS, [*fuzzing.CHARACTERS, "--", "[" * 5000, "9" * 5000]
        )
        with suppress(Refused):
            assert parser.parse_args(["--seed=1", *words.split(" ")]).seed == 1


def test_damaged_lora_modules(runs):
    for rng in runs(500):
        good = rng.choice(["a=b", '{"name": "a", "path": "b"}'])
        entry = fuzzing.damaged_text(rng, good, [*fuzzing.CHARACTERS, "[" * 5000])
        with suppress(VLLMValidationError):
            [module] = parse_modules([entry])
            assert module.lora_name and module.lora_path


def test_each_line_of_a_damaged_batch_has_an_id_of_its_own(runs, tmp_path):
    pieces = [b"\n", b"\r\n", b"\xef\xbb\xbf", b"\xff", b"\0", b" ", b"\xe2\x80\xa8"]
    for rng in runs(300):
        data = b"{" + fuzzing.damaged_text(rng, b'"a": 1}\n' + b'{"a": 1}\n' * 3, pieces)
        (tmp_path / "in").write_bytes(data)
        lines = list(read_lines(tmp_path / "in", "model", rng.choice([4, 8, 100])))
        assert len({line.id for line in lines}) == len(lines) > 0
        assert all(line.data in data.splitlines()[line.number - 1] for line in lines)


def test_damaged_results_are_refused_untouched_or_resumed(runs, tmp_path):
    ids, path = [f"batch_req_{i}" for i in range(3)], tmp_path / "out"
    batch = BatchJob(
        ids, custom_ids=set, model="m", settings=BatchSettings(EngineArgs("m"), ServiceOptions())
    )

    def add_the_rest(results):
        for id in ids:
            if id not in results:
                results.add({"id": id, "response": {"body": {}}, "error": None})
        results.finish()

    with closing(Results(path, batch, overwrite=False)) as results:
        add_the_rest(results)
    good = path.read_text()
    for rng in runs(200):
        path.write_bytes(data := fuzzing.damaged_text(rng, good).encode())
        try:
            with closing(Results(path, batch, overwrite=False)) as results:
                add_the_rest(results)
        except VLLMValidationError:
            assert path.read_bytes() == data
        else:
            assert [json.loads(line)["id"] for line in path.read_bytes().splitlines()] == ids
