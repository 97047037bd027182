"""Coding agents and agent libraries each finish a task that edits a file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.call_formats import WRITERS
from support.scripted import scripted_server

pytestmark = pytest.mark.clients

TASK, DONE = "Say goodbye in note.txt.", "It now says goodbye."
AGENTS = Path(sys.prefix, "node_modules/.bin")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted")) as server:
        yield server


@pytest.fixture
def note(tmp_path):
    (tmp_path / "work").mkdir()
    (note := tmp_path / "work/note.txt").write_text("hello\n")
    yield note
    assert note.read_text() == "goodbye\n"


def script(server, name, **arguments):
    call = "<think>One edit will do.</think>\n\n" + WRITERS["qwen3_coder"]([(name, arguments)])
    server.script(("<|start|>tool", DONE), (f'"name": "{name}"', call), ("", "A note"))


def run(program, *words, home, folder, **variables):
    """With an empty environment, and a home of its own."""
    path = os.pathsep.join([str(Path(shutil.which("node")).parent), os.defpath])
    done = subprocess.run(
        [AGENTS / program, *words],
        cwd=folder,
        env={"HOME": str(home), "PATH": path, "DO_NOT_TRACK": "1", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0 and DONE in done.stdout, done.stdout + done.stderr


def test_codex(server, note, tmp_path):
    script(server, "exec_command", cmd="echo goodbye > note.txt")
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(
        'model = "tiny"\nmodel_provider = "local"\ncheck_for_update_on_startup = false\n'
        "[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
        '[otel]\nexporter = "none"\nmetrics_exporter = "none"\n'
        f'[model_providers.local]\nname = "local"\nbase_url = "{server.url}/v1"\n'
    )
    flags = "--skip-git-repo-check", "--sandbox", "workspace-write"
    run("codex", "exec", *flags, TASK, home=tmp_path, folder=note.parent)
    assert "<think>One edit will do.</think>" in server.last_prompt()


def test_opencode(server, note, tmp_path):
    script(server, "edit", filePath=str(note), oldString="hello", newString="goodbye")
    local = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{server.url}/v1"}}
    local["models"] = {"tiny": {"limit": {"context": 131072, "output": 1024}}}
    config = {"provider": {"local": local}, "model": "local/tiny", "share": "disabled"}
    off = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"
    variables = {f"OPENCODE_DISABLE_{each}": "1" for each in off}
    variables["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
    run("opencode", "run", TASK, home=tmp_path, folder=note.parent, **variables)


def writer(note):
    def write_note(text: str, times: int) -> str:
        """Replaces the note's text."""
        note.write_text(f"{text}\n" * times)
        return "Written."

    return write_note


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents(server, note, api):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    script(server, "write_note", text="goodbye", times=1)
    model = getattr(agents, api)(
        "tiny", openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="-")
    )
    agent = agents.Agent("editor", model=model, tools=[agents.function_tool(writer(note))])
    assert agents.Runner.run_sync(agent, TASK).final_output == DONE


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatModel"])
def test_pydantic_ai(server, note, api):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    script(server, "write_note", text="goodbye", times=1)
    model = getattr(openai, api)("tiny", provider=OpenAIProvider(f"{server.url}/v1", "-"))
    assert Agent(model, tools=[writer(note)]).run_sync(TASK).output == DONE
