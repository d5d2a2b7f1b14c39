import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_lanes_cpp_tests_pass_under_a_sanitizer(tmp_path, sanitizers):
    # -g1 gives a report its files and lines. Debug data for variables would only slow the compiler.
    flags = ["-std=c++20", "-O1", "-g1", "-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    flags += ["-Wl,--wrap=posix_fadvise,--wrap=madvise"]
    sources, program = [HERE / "lane_test.cpp", CSRC / "lane/lane.cpp"], tmp_path / "lane_test"
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "-I", CSRC, *sources, "-o", program], check=True)
    done = subprocess.run([program, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "all passed\n", "")
