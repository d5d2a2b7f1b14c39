"""Real shapes in bfloat16, through Triton's compiler and ptxas, with no GPU."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import missing

ROOT = Path(__file__).parents[2]
OLDEST_TRITON = Path(sys.prefix) / "triton-3.6"
TENSOR_CORE_KERNELS = {
    "_chunks",
    "_rows",
    "_latents",
    "_multiply",
    "_score_groups",
    "_solve_blocks",
    "_by_block",
    "_packed_linear",
}


@pytest.fixture(scope="module", params=[(90, OLDEST_TRITON), (80, None)], ids=["sm_90, Triton 3.6", "sm_80"])
def report(request):
    architecture, triton = request.param
    if triton and not triton.exists():
        missing(f"{triton}, which `make test` installs,")
    path = os.pathsep.join(str(folder) for folder in (triton, ROOT, ROOT / "tests") if folder)
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    command = [sys.executable, "-P", "-m", "support.dry_gpu", str(architecture)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout) | {"architecture": architecture}


def test_every_kernel_compiles(report):
    sources = (path.read_text() for path in (ROOT / "kernels/kvrelay_kernels/triton").glob("*.py"))
    launched = {
        name for source in sources for name in re.findall(r"(?:launch|_by_stream)\(\s*(_\w+),", source)
    }
    assert len(launched) > 20
    assert {kernel["name"] for kernel in report["kernels"]} == launched


def test_products_use_tensor_cores(report):
    for kernel in report["kernels"]:
        assert bool(kernel["instructions"]) == (kernel["name"] in TENSOR_CORE_KERNELS), kernel
    chunks = {k["constants"]["DIM"]: k["instructions"] for k in report["kernels"] if k["name"] == "_chunks"}
    instruction = "wgmma.mma_async" if report["architecture"] == 90 else "mma.sync"
    assert chunks == {dim: [instruction] for dim in ("64", "128", "256")} | {"512": ["mma.sync"]}


def test_every_kernel_fits_the_shared_memory_of_the_smallest_card(report):
    limit = (227 if report["architecture"] == 90 else 99) * 1024
    assert not [kernel for kernel in report["kernels"] if kernel["shared_bytes"] > limit]


@pytest.mark.parametrize("report", [(90, OLDEST_TRITON)], ids=["sm_90, Triton 3.6"], indirect=True)
def test_no_kernel_spills_registers(report):
    assert not [kernel for kernel in report["kernels"] if kernel["stack_bytes"]]


def test_no_kernel_that_unpacks_weights_spills_on_either_card(report):
    kernels = [kernel for kernel in report["kernels"] if "bits" in kernel["constants"].get("FORMAT", "")]
    assert {kernel["name"] for kernel in kernels} == {"_packed_linear", "_multiply", "_unpack_rows"}
    assert not [kernel for kernel in kernels if kernel["stack_bytes"]]


def test_decode_attention_loads_one_block_of_keys_and_values_while_it_multiplies_another(report):
    kernels = [kernel for kernel in report["kernels"] if kernel["name"] == "_rows"]
    assert {kernel["constants"]["NUM_GROUPS"] != "0" for kernel in kernels} == {False, True}
    types = set()
    for kernel in kernels:
        pair = "2x{KEYS}x{DIM}x".format(**kernel["constants"])
        own = [buffer.removeprefix(pair) for buffer in kernel["buffers"] if buffer.startswith(pair)]
        assert len(own) == 2, kernel
        types.update(own)
    assert types == {"bf16", "i8"}


def test_a_packed_decode_product_of_4096_outputs_fills_an_h100(report):
    grids = [
        kernel["grid"]
        for kernel in report["kernels"]
        if kernel["name"] == "_packed_linear" and kernel["constants"]["ROWS"] == "16"
    ]
    assert [math.prod(grid) >= 2 * 132 for grid in grids] == [True] * 3


def test_nothing_compiles_once_a_model_has_loaded(report):
    assert report["late"] == []
