from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import PodSettings
from kvrelay_kernels.device import Device
from pod_engine.loading import budgets, hardware
from pod_engine.loading.hardware import take_gpu
from support.checkpoints import copy_with
from support.engine import load

GIB = 1 << 30


def test_asking_for_a_gpu_that_is_not_there_says_so_in_one_line(processes, tiny):
    done = processes.run("decode", tiny, "--device=cuda", "--port=0", env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "--device cuda needs an NVIDIA GPU" in line


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"device": "cuda", "kernels": "native"}, "runs on the CPU"),
        ({"kernels": "triton", "dtype": "bfloat16"}, "needs --dtype float32"),
        ({"gpu_memory_share": 0.5}, "this pod runs on the CPU"),
        ({"device": "cuda", "isa": "portable"}, "--isa is not for the Triton kernels"),
        ({"device": "auto", "gpu_memory_share": float("nan")}, "above 0 and at most 1"),
    ],
)
def test_settings_that_do_not_fit_the_hardware_are_refused(tiny, monkeypatch, settings, words):
    pretend_gpu(monkeypatch, (9, 0))
    with pytest.raises(SetupError, match=words):
        load(tiny, **settings)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantize_takes_the_gpu_only_when_asked(tiny, tmp_path, monkeypatch, caplog, quantize):
    pretend_gpu(monkeypatch, (9, 0))
    monkeypatch.setattr(hardware, "Gpu", lambda index: Device())
    monkeypatch.setattr(hardware, "_triton_backend", lambda device: Mock(description="Triton"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    caplog.set_level("INFO")

    def choose(**settings):
        checkpoint = open_checkpoint(str(copy_with(tiny, tmp_path, dtype="float16")), weights=False)
        return hardware.choose_hardware(
            PodSettings(quantize=quantize, **settings), checkpoint, 0, exports=False
        )

    assert "Triton" in choose(device="cuda").description
    assert "--quantize" not in caplog.text
    assert "native" in (usual := choose()).description
    assert "--quantize runs on the CPU unless --device cuda" in caplog.text
    assert usual.dtype_name == {"int8": "float32", "int4": "bfloat16"}[quantize]


def pretend_gpu(monkeypatch, capability):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": capability,
        "get_device_name": "X",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def test_auto_takes_the_cpu_for_its_own_options_and_says_when_the_gpu_is_too_old(tiny, monkeypatch, caplog):
    pretend_gpu(monkeypatch, (7, 5))
    assert "native" in load(tiny, device="auto", quantize="int8").description
    own = [each for each in caplog.records if each.name.startswith("pod_engine")]
    assert [each.message for each in own if each.levelname != "INFO"] == []
    assert "native" in load(tiny, device="auto").description
    assert "Running on the CPU" in caplog.text
    with pytest.raises(SetupError, match=r"compute capability 8\.0 or later, not X"):
        load(tiny, device="cuda")


@given(st.integers(1, 20), st.integers(1, 9))
def test_the_pods_of_one_machine_share_each_gpu_out_exactly(num_pods, num_gpus):
    seats = [take_gpu(index, num_pods, num_gpus) for index in range(num_pods)]
    assert {gpu for gpu, _ in seats} == set(range(min(num_pods, num_gpus)))
    assert all(seats.count(seat) == seat[1] for seat in seats)


def test_a_gpus_pool_takes_its_spare_memory_less_a_margin():
    slot = 128 << 10
    sizes = budgets.PoolSizes([slot], [None], 16)
    assert 48 * GIB < budgets.num_gpu_tokens(PodSettings(), sizes, 50 * GIB) * slot < 49 * GIB
    assert budgets.num_gpu_tokens(PodSettings(kv_cache_tokens=160), sizes, 50 * GIB) == 160
    with pytest.raises(SetupError, match=r"needs 122\.1 GiB; the GPU's spare memory holds"):
        budgets.num_gpu_tokens(PodSettings(kv_cache_tokens=10**6), sizes, 50 * GIB)
    with pytest.raises(SetupError, match="leaves no room"):
        budgets.num_gpu_tokens(PodSettings(), sizes, GIB)


def test_layers_with_a_window_leave_most_of_the_memory_to_those_without():
    """Gemma 3 27B: with pools of one size, 20 GiB would hold 42,000 tokens."""
    sizes = budgets.PoolSizes([52 * 8192, 10 * 8192], [1024, None], 16)
    num_tokens = sizes.fitting(20 * GIB)
    assert (num_tokens, sizes.longest(num_tokens), sizes.num_pages(num_tokens)) == (
        113_975,
        113_968,
        [1780, 7123],
    )
    assert [sizes.longest(count) for count in (1024, 1056)] == [1024, 1056]


def test_a_pool_that_holds_a_window_holds_a_sequence_of_any_length():
    sizes = budgets.PoolSizes([8], [1024], 16)
    assert [sizes.longest(count) for count in (1055, 1056)] == [1040, 2**31]
