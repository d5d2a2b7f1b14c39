"""Transfers to and from a device, whose copies run beside the model."""

import asyncio
from dataclasses import replace

import pytest

from kvrelay import Client, Sampling
from kvrelay_kernels.device import Device
from support.checkpoints import make_small, random_prompt
from support.cluster import until
from support.oracle import tokens_of_transformers
from support.sides import DEVICE_NAME

SAMPLING = Sampling(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.mark.parametrize(("family", "transfer"), [("llama", "nixl"), ("qwen4_exp_text", "grpc")])
def test_triton_pods_give_the_tokens_of_transformers(processes, tmp_path, family, transfer):
    folder, prompt = make_small(tmp_path / "model", family), random_prompt(21)
    flags = ["--kernels=triton", f"--device={DEVICE_NAME}", "--kv-cache-tokens=256", "--page-size=4"]
    flags += [f"--transfer={transfer}"] + ["--state-cache-mib=1"] * (family != "llama")
    server = processes.start("serve", folder, *flags, "--prefill-chunk-size=12", "--local-prefill-tokens=0")
    with Client(server.address()) as client:
        answer = client.generate(prompt, SAMPLING)
    assert answer.token_ids == tokens_of_transformers(folder, prompt, 6)
    assert (answer.trace.placement, answer.trace.chunks) == ("remote", (12, 8))
    assert "Triton" in server.log()


async def test_a_triton_pod_and_a_native_pod_read_each_others_pages_and_states(cluster, tmp_path):
    cluster.folder = make_small(tmp_path, "qwen4_exp_text")
    prompt, sampling = random_prompt(14), replace(SAMPLING, max_tokens=2)
    expected = await cluster.undisturbed(prompt, sampling)
    triton = {"kernels": "triton", "device": DEVICE_NAME, "state_cache_mib": 1}
    for first, second in ((triton, {}), ({}, triton)):
        pods = await cluster.pod("prefill", **first), await cluster.pod("decode", **second)
        answer = await (await cluster.router(*pods, local_prefill_tokens=0)).client.generate(prompt, sampling)
        assert (answer.trace.placement, answer.token_ids) == ("remote", expected.token_ids)


class SlowSideStream(Device):
    """An upload lands only when the model waits for it."""

    def __init__(self):
        super().__init__()
        self.pending = []

    def upload(self, data, scatter):
        self.pending.append((data, scatter))

    def fence(self):
        while self.pending:
            super().upload(*self.pending.pop(0))


async def test_the_model_waits_for_uploads_when_a_transfer_ends_or_is_cancelled_and_not_before(cluster):
    prefill, decode, router = await cluster.pair(chunk_size=96, transfer="grpc")
    decode.transport.shards.own.device = device = SlowSideStream()
    prefill.allow(1)
    cancelled = asyncio.create_task(router.client.generate(random_prompt(300), SAMPLING))
    await until(lambda: device.pending)
    stream = router.client.stream(random_prompt(5), replace(SAMPLING, max_tokens=4000))
    await anext(stream)
    assert device.pending
    cancelled.cancel()
    await until(lambda: not device.pending)
    await stream.aclose()

    prefill.allow(None)
    answer = await router.client.generate(random_prompt(300, 1), SAMPLING)
    assert answer.trace.placement == "remote"
    await cluster.assert_undisturbed(answer, random_prompt(300, 1), SAMPLING)
