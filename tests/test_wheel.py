import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from kvrelay import Client, Sampling
from support.checkpoints import random_prompt


def test_a_wheel_serves_from_outside_the_checkout(processes, tiny, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, Path(__file__).parents[1]], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "kvrelay_protos/v1/inference.proto" in names
    assert not {name.split("/")[0] for name in names} & {"kernels", "protos", "tests", "benchmarks"}

    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    subprocess.run([*pip, "--python", venv / "bin/python", "install", "--no-deps", wheel], check=True)
    # This borrows the dependencies. It doesn't borrow the editable install, whose own .pth is not read.
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    processes.program = venv / "bin/kvrelay"
    server = processes.start("serve", tiny)
    with Client(server.address()) as client:
        assert client.generate(random_prompt(100), Sampling(max_tokens=1)).trace.placement == "remote"
    for pod in server.children():
        (core,) = {mapping.path for mapping in pod.memory_maps() if "kvrelay_kernels" in mapping.path}
        assert Path(core).is_relative_to(venv)
