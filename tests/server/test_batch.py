import fcntl
import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from support.servers import CHAT, COMPLETIONS, ENVIRONMENT, HELLO, ON_CPU, VLLM, has_ended, wait_for
from vllm_serve.batch.files import read_lines


def line(custom_id, url=COMPLETIONS, **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False).encode()


def results(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


@pytest.fixture
def files(tmp_path, model):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    return source, target, ["run-batch", "-i", source, "-o", target, "--model", model, *ON_CPU]


def test_bad_lines_get_errors_and_the_rest_run(vllm, files, server):
    source, target, command = files
    good = line("東京", prompt="hello", temperature=0, stream=True)
    lines = [
        (good, 200),
        (b"{not json", 400),
        (line("chat", CHAT, messages=HELLO, temperature=0, max_tokens=8), 200),
        (b"[1]", 400),
        (line("latin-1", prompt="café").replace("é".encode(), b"\xe9"), 400),
        (line("url", "/v1/other", prompt="a"), 400),
        (line("model", prompt="a", model="other"), 404),
        (line("type", prompt="a", n="two"), 400),
        (line("grammar", prompt="a", guided_regex="("), 400),
        (line(None, prompt="a"), 400),
        (b"[" * 10_000, 400),
        (good, 200),
        (line(7, "/V1/Completions/", prompt="a\u2028b").replace(b"POST", b"post"), 200),
    ]
    source.write_bytes(b"\xef\xbb\xbf" + b"\r\n \r\n".join(text for text, _ in lines))
    assert vllm(*command)[0] == 0
    found = results(target)
    assert [each["response"]["status_code"] for each in found] == [status for _, status in lines]
    assert [bool(each["error"]) for each in found] == [status != 200 for _, status in lines]
    assert [found[i]["custom_id"] for i in (0, 1, 5, -1)] == ["東京", None, "url", 7]
    assert (found[7]["error"]["param"], found[7]["error"]["line"]) == ("n", 15)
    assert found[0]["response"]["body"]["choices"] == server.complete()["choices"]
    assert found[2]["response"]["body"]["choices"] == server.chat()["choices"]

    # Saved by another editor, and less its bad lines, it is done already.
    source.write_bytes(b"".join(text + b"\n" for text, status in lines if status == 200))
    assert "--overwrite" in vllm(*command, "--model", "/another")[2]
    assert vllm(*command)[0] == 0
    assert results(target) == [each for each in found if not each["error"]]


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_line_over_the_limit_is_not_read_whole(tmp_path, end):
    given = [b"\xef\xbb\xbf" + b"a" * 100, b"b" * 101, b" " * 50 + b"c" * 2**22, b"d" * 100]
    (tmp_path / "in").write_bytes(end.join(given))
    lines = read_lines(tmp_path / "in", "model", 100)
    assert [(x.number, len(x.data)) for x in lines] == [(1, 100), (2, 101), (3, 102), (4, 100)]


@pytest.mark.thorough
def test_a_killed_run_resumes_with_no_line_lost_or_repeated(vllm, files):
    source, target, command = files
    ids = [f"r{i}" for i in range(150)]
    source.write_bytes(b"\n".join(line(id, prompt=id, max_tokens=40) for id in ids))
    words = [*VLLM, *map(str, command), "--max-num-seqs", "2"]
    with subprocess.Popen(words, env=os.environ | ENVIRONMENT) as first:
        try:
            wait_for(lambda: target.exists() and target.read_bytes().count(b"\n") > 10, 300)
            children = psutil.Process(first.pid).children()
        finally:
            first.kill()
    wait_for(lambda: all(map(has_ended, children)))
    *kept, cut, _ = target.read_bytes().split(b"\n")
    assert len(kept) < 149
    target.write_bytes(b"\n".join([*kept, cut[:50]]))
    assert vllm(*command)[0] == 0
    assert [each["custom_id"] for each in results(target)] == ids
    assert set(kept) < set(target.read_bytes().splitlines())


@pytest.mark.parametrize("held", [b"notes", b"notes\n", b'{"id": "other", "error": null}\n'])
def test_another_files_content_is_never_lost(vllm, files, held):
    source, target, command = files
    source.write_bytes(b"\n")
    target.write_bytes(held)
    status, _, errors = vllm(*command)
    assert status == 1 and "--overwrite" in errors and target.read_bytes() == held
    assert vllm(*command, "--overwrite")[0] == 0 and target.read_bytes() == b""


@pytest.fixture
def released(tmp_path, model, monkeypatch):
    """A batch that release 0.35 finished, on a model in the folder `model`."""
    shutil.copytree(Path(__file__).with_name("batch-0.35"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "model").symlink_to(model)
    monkeypatch.chdir(tmp_path)
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    return source, target, ["run-batch", "-i", source, "-o", target, "--model", "model", *ON_CPU]


def test_a_released_file_resumes_and_edited_lines_are_redone(vllm, released):
    source, target, command = released
    before = target.read_bytes().splitlines()
    source.write_text(source.read_text().replace('"two"', "2").replace("the dog", "the dog and"))
    assert vllm(*command)[0] == 0
    found = results(target)
    assert target.read_bytes().splitlines()[:2] == before[:2]
    assert [(each["custom_id"], each["error"]) for each in found] == [(x, None) for x in "abcd"]
    sizes = [
        x["response"]["body"]["usage"]["prompt_tokens"] for x in (json.loads(before[3]), found[3])
    ]
    assert sizes[0] < sizes[1]

    # Neither a line that is gone, nor another batch with the same ids, costs a result.
    kept, text = target.read_bytes(), source.read_text()
    for edited, message in [
        (text.replace('"d"', '"e"'), "custom_id 'd', which the input no longer has"),
        (text.replace('"POST"', '"post"'), "not a result for this input"),
    ]:
        source.write_text(edited)
        status, _, errors = vllm(*command)
        assert (status, target.read_bytes()) == (1, kept) and message in errors


def test_a_run_with_other_settings_is_refused(vllm, files, model):
    source, target, command = files
    source.write_bytes(line("a", prompt="a", max_tokens=1))
    assert vllm(*command, "--revision", "v1")[0] == 0
    kept = target.read_bytes()
    assert str(model).encode() not in json.dumps(results(target)[0]["settings"]).encode()
    for flags, named in [
        ([], "--revision"),
        (["--revision", "v2"], "--revision"),
        (["--revision", "v1", "--tokenizer", "other", "--dtype", "half"], "--dtype, --tokenizer"),
    ]:
        status, _, errors = vllm(*command, *flags)
        assert (status, target.read_bytes()) == (1, kept) and f"other settings: {named}." in errors
    harmless = ["--max-num-seqs", "3", "--dtype", "float", "--chat-template", "{{ messages }}"]
    assert vllm(*command, "--revision", "v1", *harmless)[0] == 0 and target.read_bytes() == kept


def test_old_results_stay_until_new_ones_exist(vllm, released):
    source, target, command = released
    kept, beside = target.read_bytes(), target.with_name("out.jsonl.partial")
    source.write_bytes(line("x", prompt="a", max_tokens=1, model="model"))
    for flags, message in [
        (["--model", "./modle"], "no folder"),
        (["--served-model-name", "modle"], "Every request failed"),
    ]:
        status, _, errors = vllm(*command, "--overwrite", *flags)
        assert (status, target.read_bytes()) == (1, kept) and message in errors
        assert not beside.exists()
    assert vllm(*command, "--overwrite")[0] == 0
    assert [each["custom_id"] for each in results(target)] == ["x"] and not beside.exists()

    # As a kill leaves them, just before the end. The next run goes on from the new results.
    new = target.rename(beside).read_bytes()
    target.write_bytes(kept)
    assert vllm(*command)[0] == 0 and target.read_bytes() == new and not beside.exists()


def test_files_that_cannot_be_used(vllm, files):
    source, target, command = files
    assert "--input-file" in vllm(*command)[2]
    source.write_text(line("a", prompt="a").decode(), "utf-16")
    assert "Save it as UTF-8" in vllm(*command)[2]
    source.write_bytes(line("a", prompt="a"))
    assert "not the input" in vllm(*command, "-o", source)[2]
    with target.open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "Another run" in vllm(*command)[2]
