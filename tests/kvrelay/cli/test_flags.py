import pytest
import typer.main
from typer.testing import CliRunner

from kvrelay.cli.commands import app
from kvrelay.process import run_router
from kvrelay_core.errors import SetupError


@pytest.fixture
def router_gets(monkeypatch):
    def invoke(*arguments, **env):
        calls = []
        monkeypatch.setattr(run_router, "run_router", lambda *given: calls.append(given))
        CliRunner().invoke(
            app, ["router", "m", *arguments], env={"KVRELAY_DECODE": "a:1"} | env, catch_exceptions=False
        )
        return calls[0][2:]

    return invoke


@pytest.mark.parametrize(
    ("arguments", "env", "size"),
    [
        ([], {}, None),
        ([], {"KVRELAY_PREFILL_CHUNK": "0"}, 0),
        ([], {"KVRELAY_PREFILL_CHUNK": "1", "LLAMA_ARG_BATCH": "2048"}, 2048),
        (["--batch-size=3"], {"KVRELAY_PREFILL_CHUNK": "1", "LLAMA_ARG_BATCH": "2"}, 3),
        (["--prefill-chunk-size=0", "--batch-size=3"], {"KVRELAY_PREFILL_CHUNK": "1"}, 0),
    ],
)
def test_the_strongest_chunk_size_wins(router_gets, arguments, env, size):
    assert router_gets(*arguments, **env)[0].chunk_size == size


def test_pods_come_from_repeated_flags_or_from_lists(router_gets):
    expected = [("prefill", "[::1]:5"), ("decode", "a:1"), ("decode", "b.c:2")]
    assert router_gets("--prefill=[::1]:5", "--decode=a:1", "--decode=b.c:2")[1] == expected
    assert router_gets(KVRELAY_PREFILL="[::1]:5", KVRELAY_DECODE="a:1,b.c:2")[1] == expected
    assert router_gets(KVRELAY_PREFILL="[::1]:5", KVRELAY_DECODE="a:1, b.c:2")[1] == expected


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ([], {"KVRELAY_PREFILL_CHUNK": "-1"}, "KVRELAY_PREFILL_CHUNK must be from 0"),
        (["--ttft-target-ms=0"], {}, "--ttft-target-ms must be a number above 0"),
        (["--itl-target-ms=nan"], {}, "--itl-target-ms must be a number above 0"),
        (["--prefill=nowhere"], {}, "--prefill takes HOST:PORT"),
        (["--prefill=a:1"], {}, "a:1 is given more than once"),
    ],
)
def test_a_bad_value_is_named(router_gets, arguments, env, message):
    with pytest.raises(SetupError, match=message):
        router_gets(*arguments, **env)


def test_every_flag_has_its_variable_and_serve_takes_every_pod_and_router_flag():
    flags = {
        name: {p.opts[0]: p.envvar for p in command.params if p.opts[0].startswith("--") and not p.hidden}
        for name, command in typer.main.get_command(app).commands.items()
    }
    for name, own in flags.items():
        for flag, variables in own.items():
            assert "KVRELAY_" + "BENCH_" * (name == "bench") + flag[2:].upper().replace("-", "_") in variables
    assert {*flags["prefill"], *flags["decode"], *flags["router"]} - {*flags["serve"]} == {
        "--prefill",
        "--decode",
    }
