import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"


@pytest.mark.parametrize(
    ("source", "sanitizers"),
    [("lane/lane.cpp", "thread"), ("lane/lane.cpp", "address,undefined"), ("thread_pool.cpp", "thread")],
)
def test_the_cpp_tests_pass_under_a_sanitizer(tmp_path, source, sanitizers):
    # -g1 gives a report its files and lines. Debug data for variables would only slow the compiler.
    flags = ["-std=c++20", "-O1", "-g1", "-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    flags += ["-Wl,--wrap=posix_fadvise,--wrap=madvise"] * source.startswith("lane")
    sources, program = [HERE / f"{Path(source).stem}_test.cpp", CSRC / source], tmp_path / "test"
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "-I", CSRC, *sources, "-o", program], check=True)
    done = subprocess.run([program, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "all passed\n", "")
