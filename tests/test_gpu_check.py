import subprocess
from pathlib import Path


def test_the_gpu_check_gets_through_a_rehearsal(tmp_path):
    command = ["make", "--silent", "gpu-check", f"ARGS=--rehearse --scratch {tmp_path}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    assert [target for _, _, target, _ in rows if target.endswith("x")] == [
        "0.8x",
        "0.8x",
        "0.75x",
        "3x",
        "3x",
    ]
    assert [float(measured) < 0.001 for item, measured, *_ in rows if "logprob" in item] == [True, True]
