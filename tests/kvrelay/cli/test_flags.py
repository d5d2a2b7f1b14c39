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
        (["--served-model-name="], {}, "--served-model-name must be printable, and not empty"),
        *(
            ([f"--cors-origin={origin}"], {}, "--cors-origin takes")
            for origin in (
                "a.com",
                "null",
                "http://a.com/app",
                "https://*.a.com",
                "http://a:99999",
                "http://u@a",
            )
        ),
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


def test_names_and_origins_come_from_repeated_flags_or_from_lists(router_gets):
    assert (router_gets()[0].cors_origins, router_gets()[0].served_model_names) == ((), ())
    assert router_gets("--served-model-name=b", "--served-model-name=a")[0].served_model_names == ("b", "a")
    assert router_gets(KVRELAY_SERVED_MODEL_NAME="b, a,b")[0].served_model_names == ("b", "a")
    origins = {
        "*": "*",
        "HTTPS://Example.com:443/": "https://example.com",
        "http://[::1]:443": "http://[::1]:443",
        "http://bücher.example": "http://xn--bcher-kva.example",
        "chrome-extension://abc": "chrome-extension://abc",
    }
    assert router_gets(KVRELAY_CORS_ORIGIN=",".join(origins))[0].cors_origins == tuple(origins.values())


@pytest.fixture
def serve(monkeypatch):
    """Gives the model with the pods' and the logs' settings, or else what was printed."""

    def invoke(*arguments, **env):
        calls = []
        monkeypatch.setattr(run_router, "run_local", lambda *given: calls.append(given))
        monkeypatch.setattr("kvrelay_core.logs.set_up", lambda *_: None)
        done = CliRunner().invoke(
            app, ["serve", *arguments], env={"COLUMNS": "200"} | env, catch_exceptions=False
        )
        return (calls[0][0], *calls[0][3:5]) if calls else done.output

    return invoke


def test_vllms_spellings_mean_the_same_as_flags_and_as_variables(serve):
    own = serve(
        "m", "--tensor-parallel=2", "--gpu-memory-share=0.5", "--log-level=warning", "--isa=avx2_vnni"
    )
    assert (own[1].tensor_parallel, own[1].isa, own[2].log_level) == (2, "avx2_vnni", "warning")
    theirs = {
        "model": "m",
        "tensor-parallel-size": "2",
        "gpu_memory_utilization": "0.5",
        "log-level": "WARNING",
    }
    assert serve(*(f"--{name}={value}" for name, value in theirs.items()), "--isa=avx2_vnni") == own
    variables = {f"KVRELAY_{name.upper().replace('-', '_')}": value for name, value in theirs.items()}
    assert serve(**variables, KVRELAY_ISA="avx2_vnni") == own
    assert serve("m", "-tp", "2")[1].tensor_parallel == 2
    assert serve("-h") == serve("--help")


def test_the_model_is_given_once(serve):
    assert serve("a", KVRELAY_MODEL="b")[0] == "a"
    assert "MODEL is a, but --model is b" in serve("a", "--model=b")
    assert "Missing argument 'MODEL'" in serve()


def test_max_model_len_is_read_as_in_vllm(serve):
    lengths = {
        "4096": 4096,
        "32k": 32000,
        "32K": 32768,
        "25.6k": 25600,
        "1M": 1 << 20,
        "auto": None,
        "-1": None,
    }
    assert {text: serve("m", "--max-model-len", text)[1].max_model_len for text in lengths} == lengths
    for text in ("0", "1", "2.5", "32kb", "9999M", ""):
        assert "must be a whole number of tokens" in serve("m", f"--max-model-len={text}")


def test_routed_experts_are_asked_for_by_either_name_or_variable(serve, router_gets):
    for name in ("return-routed-experts", "enable-return-routed-experts"):
        variable = {f"KVRELAY_{name.upper().replace('-', '_')}": "1"}
        assert serve("m", f"--{name}")[1].return_routed_experts
        assert router_gets(**variable)[0].return_routed_experts
    assert not serve("m", KVRELAY_RETURN_ROUTED_EXPERTS="false")[1].return_routed_experts
