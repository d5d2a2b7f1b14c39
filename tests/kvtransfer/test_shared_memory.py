"""When pages go through shared memory, and when frames carry them. test_transfer.py has the contract."""

import logging
import os

import pytest

from kvrelay import Sampling
from kvrelay_kernels.shared_memory import open_memory
from kvtransfer import shared_memory
from support.checkpoints import random_prompt

SAMPLING = Sampling(max_tokens=8, seed=5, logprobs=1, ignore_eos=True)


async def transfer(cluster, prefill, router, seed=0):
    """Whether the frames were offers, and how many tokens arrived."""
    prompt, are_offers = random_prompt(300, seed), set()

    async def note(frame):
        are_offers.add(frame.HasField("offer"))
        return [frame]

    prefill.tamper = note
    answer = await router.client.generate(prompt, SAMPLING)
    await cluster.assert_undisturbed(answer, prompt, SAMPLING)
    (is_offer,) = are_offers
    return is_offer, answer.trace.transferred_tokens


@pytest.mark.parametrize(
    ("of_prefill", "of_decode", "page_size", "is_shared"),
    [
        ("auto", "auto", 16, True),
        ("grpc", "auto", 16, False),
        ("auto", "grpc", 16, False),
        ("auto", "auto", 5, False),
    ],
)
async def test_memory_is_shared_if_both_pods_can(
    cluster, caplog, of_prefill, of_decode, page_size, is_shared
):
    caplog.set_level(logging.INFO)
    prefill = await cluster.pod("prefill", transfer=of_prefill, page_size=page_size)
    decode = await cluster.pod("decode", transfer=of_decode, page_size=page_size)
    router = await cluster.router(prefill, decode, local_prefill_tokens=0)
    assert await transfer(cluster, prefill, router) == (is_shared, 299)
    assert ("through shared memory" in caplog.text) == is_shared


async def test_a_pod_on_another_machine_gets_frames_with_bytes(cluster):
    prefill, decode, router = await cluster.pair(transfer="auto", local_prefill_tokens=0)
    decode.transport.memory_name += "0"  # its process and descriptor exist here too, but are another file
    assert await transfer(cluster, prefill, router) == (False, 299)


async def test_a_pod_that_is_refused_access_says_so_and_asks_for_bytes_from_then_on(
    cluster, caplog, monkeypatch
):
    prefill, _, router = await cluster.pair(transfer="auto", local_prefill_tokens=0)

    def one_way(file_name):
        if file_name == prefill.transport.memory_name:
            raise PermissionError("Permission denied")
        return open_memory(file_name)

    monkeypatch.setattr(shared_memory, "open_memory", one_way)
    assert [await transfer(cluster, prefill, router, seed) for seed in (0, 1)] == [(True, 0), (False, 299)]
    assert "Permission denied. Pages travel over gRPC from now on" in caplog.text


def test_a_name_can_open_no_ordinary_file(tmp_path):
    with (tmp_path / "secret").open("w+") as file:
        print("secret", file=file, flush=True)
        with pytest.raises(FileNotFoundError):
            open_memory(f"{os.getpid()}:{file.fileno()}:secret")
