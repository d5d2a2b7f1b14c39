"""Other people's clients, each with its own defaults, on SmolLM3-3B. Their scripts are in clients/."""

import functools
import json
import shutil
from pathlib import Path

import pytest

from kvrelay_core.checkpoint import open_checkpoint
from support.processes import Processes

MODEL = "HuggingFaceTB/SmolLM3-3B"
SCRIPTS = Path(__file__).with_name("clients")
INSTALLED = Path(__file__).parents[2] / ".venv/clients"  # by `make test-models`
OWN_SDKS = ["openai_chat", "openai_responses", "anthropic"]
FULL = [*OWN_SDKS, "pydantic_ai", "openai_agents", "langchain", "litellm", "vercel"]
NO_CALLS_HOME = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
ADA = {"name": "Ada", "age": 36}

pytestmark = pytest.mark.timeout(1800)


def greedy_copy(source, target):
    """Clients send no temperature or seed, so only the checkpoint's default can make a run repeatable."""
    shutil.copytree(source, target, copy_function=lambda file, link: Path(link).symlink_to(file))
    config = target / "generation_config.json"
    defaults = json.loads(config.read_text())
    config.unlink()
    config.write_text(json.dumps(defaults | {"temperature": 0}))
    return target


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Gives a client's outcome in one case. Its script runs once, for all of them."""
    folder = shutil.copytree(SCRIPTS, tmp_path_factory.mktemp("clients"), dirs_exist_ok=True)
    (folder / "node_modules").symlink_to(INSTALLED / "node_modules")
    model = greedy_copy(open_checkpoint(MODEL, weights=True).folder, folder / "model")
    with Processes(folder) as processes:
        flags = "--quantize=int4", "--prefill-pods=0", "--kv-cache-tokens=8192", "--api-key=key"
        server = processes.start("serve", model, f"--served-model-name={MODEL}", *flags)
        variables = NO_CALLS_HOME | {
            "MODEL": MODEL,
            "OPENAI_BASE_URL": f"{server.url()}/v1",
            "OPENAI_API_KEY": "key",
            "ANTHROPIC_BASE_URL": server.url(),
            "ANTHROPIC_API_KEY": "key",
            "HF_HOME": str(folder / "hub"),
        }

        @functools.cache
        def run(client):
            (script,) = folder.glob(f"with_{client}.*")
            program = INSTALLED / "bin" / ("python" if script.suffix == ".py" else "node")
            process = processes.start_other(
                program, script, report := folder / f"{client}.json", env=variables
            )
            assert process.wait() == 0, process.log()
            return json.loads(report.read_text())

        def outcome(client, case):
            found = run(client)[case]
            assert "error" not in found, found["error"]
            return found["value"], found["cities"]

        yield outcome
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("client", [*FULL, "instructor"])
def test_a_chat(outcome, client):
    text, _ = outcome(client, "chat")
    assert "Paris" in text
    assert "think>" not in text


@pytest.mark.parametrize("client", FULL)
def test_a_streamed_chat_has_the_same_text(outcome, client):
    pieces, _ = outcome(client, "stream")
    assert "".join(pieces) == outcome(client, "chat")[0]


@pytest.mark.parametrize("client", FULL)
def test_a_loop_of_tool_calls(outcome, client):
    text, cities = outcome(client, "tools")
    assert cities == ["Oslo"]
    assert "17" in text


@pytest.mark.parametrize("client", [*FULL, "instructor"])
def test_a_structured_answer(outcome, client):
    assert outcome(client, "structured")[0] == ADA


def test_a_structured_answer_streams(outcome):
    (first, *_, last), _ = outcome("instructor", "structured_stream")
    assert first != last == ADA


@pytest.mark.parametrize("client", OWN_SDKS)
def test_a_thought_comes_apart_from_its_answer(outcome, client):
    (thought, text), _ = outcome(client, "thinking")
    assert "France" in thought
    assert "Paris" in text
    assert "think>" not in thought + text


@pytest.mark.parametrize("kind", ["loglikelihood", "generation"])
def test_lm_eval_finishes_a_task(outcome, kind):
    assert outcome("lm_eval", kind)[0] == 1
