"""The Dockerfile, as far as it can be tried with no container runtime."""

import re
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from kvrelay import Client, Sampling
from support.checkpoints import random_prompt
from support.processes import KVRELAY, program, wait_until

ROOT = Path(__file__).parents[1]


def stages():
    """By name: a stage's instructions, after those of the stage that it builds on."""
    found, text = {}, re.sub(r"(?m)^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text())
    for word, rest in re.findall(r"(?m)^([A-Z]+) (.*)", text):
        if word == "FROM":
            parent, _, name = rest.split()
            found[name] = current = list(found.get(parent, []))
        else:
            current.append((word, re.sub(r"^--mount=\S+ ", "", rest)))
    return found


def test_the_dockerfile_passes_hadolint():
    done = subprocess.run([program("hadolint"), ROOT / "Dockerfile"], capture_output=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_each_target_runs_kvrelay_itself_as_the_charts_user(target):
    last = dict(stages()[target])
    assert (last["ENTRYPOINT"], last["USER"]) == ('["kvrelay"]', "10001:10001")
    assert "runAsUser: 10001" in (ROOT / "helm/kvrelay/templates/_helpers.tpl").read_text()


def test_the_cuda_target_searches_where_gke_mounts_the_driver():
    settings = " ".join(rest for word, rest in stages()["cuda"] if word == "ENV").split()
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in settings


@pytest.mark.timeout(600)
def test_the_cpu_targets_install_steps_give_a_server(processes, tiny, tmp_path):
    ignored = (ROOT / ".dockerignore").read_text().replace("**/", "").split()
    shutil.copytree(ROOT, tmp_path / "src", ignore=shutil.ignore_patterns(*ignored))
    venv, steps = tmp_path / "opt/kvrelay", [*stages()["wheel"], *stages()["cpu"]]
    script = "\nhash -r\n".join(
        [
            f"export PATH={venv}/bin:{KVRELAY.parent}:$PATH PIP_COMPILE=0",
            *(rest for word, rest in steps if word == "RUN"),
        ]
    )
    # No user is added to this machine, and torch comes from wherever its pip finds it.
    script = re.sub(r'useradd .*? && |--index-url "\$TORCH_INDEX"', "", script)
    script = re.sub(r"(?<= )/(wheels|opt)\b", rf"{tmp_path}/\1", script)
    # The compiler's results for these sources are in the cache since `make install`.
    command = [ROOT / "scripts/with_ccache.sh", "sh", "-ec", script]
    done = subprocess.run(command, cwd=tmp_path / "src", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    (wheel,) = tmp_path.glob("wheels/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "kvrelay_protos/v1/inference.proto" in names
    assert "router_service/chat/templates/deepseek_v4.jinja" in names
    assert not {name.split("/")[0] for name in names} & {"kernels", "protos", "tests", "benchmarks"}
    processes.program = venv / "bin/kvrelay"
    server = processes.start("serve", tiny)
    with Client(server.address()) as client:
        assert client.generate(random_prompt(100), Sampling(max_tokens=1)).trace.placement == "remote"
    for pod in server.children():
        (core,) = {mapping.path for mapping in pod.memory_maps() if "kvrelay_kernels" in mapping.path}
        assert Path(core).is_relative_to(venv)


def test_as_the_first_process_it_hears_sigterm_while_it_waits_for_a_download(processes):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": "999"}
        command = [
            program("unshare"),
            "--map-root-user",
            "--pid",
            "--fork",
            KVRELAY,
            "decode",
            "a/b",
            "--port=0",
        ]
        container = processes.start_other(*command, env=env | {"NO_PROXY": "*", "HF_HUB_OFFLINE": "0"})
        silent_hub.settimeout(60)
        with silent_hub.accept()[0]:
            container.children()[0].terminate()
            assert container.wait(60) == 128 + signal.SIGTERM


def test_the_images_host_takes_both_families(processes, tiny):
    """In a network namespace of its own, which has only loopback."""
    host = re.search(r"KVRELAY_HOST=(\S+)", (ROOT / "Dockerfile").read_text())[1]
    connect = "import socket, sys; socket.create_connection(sys.argv[1:])"
    script = f"""
        {program("ip")} link set lo up
        {KVRELAY} router {tiny} --host={host} --decode=127.0.0.1:1 &
        for place in "127.0.0.1 8000" "127.0.0.1 50051" "::1 8000" "::1 50051"; do
          until {sys.executable} -c "{connect}" $place 2>/dev/null; do sleep 0.2; done
        done
        echo both"""
    container = processes.start_other(program("unshare"), "--map-root-user", "--net", "sh", "-fec", script)
    wait_until(lambda: container.poll() is not None)
    assert "both" in container.log()
