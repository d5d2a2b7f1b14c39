"""What only NIXL has: moves that go on by themselves, from a pod that may freeze or die."""

import asyncio
import functools
import itertools
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from kvrelay import Sampling
from kvrelay_core.errors import SetupError
from kvrelay_kernels.kv_pool import KVShape
from kvtransfer.nixl import agent, bays, moves, peer, shard, transport
from kvtransfer.nixl.peer import Peer, Way
from kvtransfer.nixl.transport import NixlTransport
from kvtransfer.receiver import Transfer
from pod_engine.cache.allocator import Allocator
from support.checkpoints import random_prompt
from support.cluster import until
from support.processes import has_ended, wait_until

PROMPT = random_prompt(300)
SAMPLING = Sampling(max_tokens=12, temperature=1, seed=5, logprobs=3, ignore_eos=True)


@pytest.fixture(autouse=True)
def over_nixl(cluster):
    cluster.settings = {"transfer": "nixl"}


@pytest.fixture(params=["shared memory", "TCP"])
def network(request, monkeypatch):
    if request.param == "TCP":
        monkeypatch.setenv("UCX_TLS", "tcp,self")
    return request.param


@pytest.fixture
def stuck(monkeypatch):
    """While it has an item, no read or write starts. Each look at one then adds an item."""
    looks, start = [None], Peer.start

    def start_late(peer, *arguments):
        is_done = functools.cache(lambda: start(peer, *arguments))
        is_held = peer._action == ("write" if "UCX_TLS" in os.environ else "read")
        return lambda: looks.append(None) if looks and is_held else is_done()()

    monkeypatch.setattr(Peer, "start", start_late)
    return looks


@pytest.mark.parametrize("ranks", [1, 2])
async def test_a_cancelled_transfer_keeps_its_pages_until_its_writes_have_ended(
    cluster, network, stuck, caplog, ranks
):
    prefill, decode = await cluster.pod("prefill"), await cluster.pod("decode", tensor_parallel=ranks)
    router = await cluster.router(prefill, decode)
    request = asyncio.create_task(router.client.generate(PROMPT, SAMPLING))
    await until(lambda: len(stuck) > 1)
    request.cancel()
    await until(lambda: any(task.cancelling() and "_receive" in repr(task) for task in asyncio.all_tasks()))
    looks = len(stuck)
    await until(lambda: len(stuck) > looks + 20)
    await decode.pod.caught_up()
    assert (prefill.pod.load.pages.held, decode.pod.load.pages.held) == (19, 19)
    stuck.clear()
    await cluster.idle()
    assert decode.pod.load.pages.cached == 0
    assert (await router.client.generate(PROMPT, SAMPLING)).trace.placement == "remote"
    assert "failed" not in caplog.text
    assert caplog.text.count("only TCP") == (network == "TCP")


async def test_a_frozen_pods_late_write_reaches_no_page(cluster, processes, monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    prefill = processes.start("prefill", cluster.folder, "--transfer=nixl", "--threads=1")
    address, decode = await asyncio.to_thread(prefill.address), await cluster.pod("decode")
    router = await cluster.router(decode, SimpleNamespace(role="prefill", address=address))
    assert (await router.client.generate(random_prompt(99, 1), SAMPLING)).trace.placement == "remote"

    def freeze_first(transfer, push):
        if push:
            prefill.suspend()
            wait_until(lambda: prefill.status() == psutil.STATUS_STOPPED)
            pages.extend(push.target_blocks)
        send(transfer, push)

    send, pages = Transfer._send, []
    with monkeypatch.context() as patch:
        patch.setattr(moves, "_MAX_IDLE_POLLS", 200)
        patch.setattr(Transfer, "_send", freeze_first)
        answer = await router.client.generate(PROMPT, SAMPLING)
    assert (answer.trace.placement, "NIXL has not moved a frame" in caplog.text) == ("local", True)
    await cluster.assert_undisturbed(answer, PROMPT, SAMPLING)

    stored = decode.pod.context.pools[0].pages(16)[0][:, :, pages[0] : pages[-2]].fill_(7)
    prefill.resume()
    await asyncio.to_thread(prefill.logged, "A write to a decode pod failed")
    assert (await router.client.generate(random_prompt(99, 2), SAMPLING)).trace.placement == "remote"
    assert (stored == 7).all()


async def test_a_pod_that_is_written_to_shares_no_memory(cluster, monkeypatch):
    """A write through that could not be stopped. Only a path of that kind can read."""
    monkeypatch.setattr(NixlTransport, "_read", mock.AsyncMock(return_value=False))
    prefill, decode = await cluster.pod("prefill"), await cluster.pod("decode")
    prefill.transport.push = push = mock.Mock(wraps=prefill.transport.push)
    router = await cluster.router(prefill, decode)
    assert (await router.client.generate(PROMPT, SAMPLING)).trace.placement == "remote"

    async def read(cards):
        with (own := moves.Moves(decode.transport.shards)).begin(Way("read", cards), 0, [1], [1]) as ticket:
            await own.wait("poll", ticket)

    await read(prefill.transport._sources)
    with pytest.raises(moves.RefusedError):
        await read(push.call_args.args[0].targets)


async def test_reads_that_were_stuck_are_not_taken_for_a_lack_of_shared_memory(
    cluster, stuck, monkeypatch, caplog
):
    prefill, decode = await cluster.pod("prefill"), await cluster.pod("decode")
    router = await cluster.router(prefill, decode)
    with monkeypatch.context() as patch:
        requests = asyncio.gather(*(router.client.generate(random_prompt(99, n), SAMPLING) for n in (1, 2)))
        await until(lambda: len(decode.transport._moves._waiting) == 2)
        patch.setattr(moves, "_MAX_IDLE_POLLS", 0)
        assert [answer.trace.placement for answer in await requests] == ["local", "local"]
    assert (shard.ABANDONED in caplog.text, "only TCP" in caplog.text) == (True, False)


async def test_a_frame_is_given_up_as_soon_as_its_pod_dies(cluster, processes, stuck, caplog):
    prefill = processes.start("prefill", cluster.folder, "--transfer=nixl", "--threads=1")
    address, decode = await asyncio.to_thread(prefill.address), await cluster.pod("decode")
    router = await cluster.router(decode, SimpleNamespace(role="prefill", address=address))
    request = asyncio.create_task(router.client.generate(PROMPT, SAMPLING))
    await until(lambda: len(stuck) > 1)
    prefill.kill()
    await cluster.assert_undisturbed(await request, PROMPT, SAMPLING)
    assert "the connection broke while a frame was on its way" in caplog.text


@pytest.mark.parametrize("victim", ["prefill", "decode"])
async def test_a_pod_that_is_killed_in_mid_transfer_takes_no_other_along(cluster, processes, network, victim):
    """The other one is in this process."""
    process = processes.start(victim, cluster.folder, "--transfer=nixl", "--threads=1")
    far = SimpleNamespace(role=victim, address=await asyncio.to_thread(process.address))
    near = await cluster.pod("decode" if victim == "prefill" else "prefill")
    router = await cluster.router(far, near, chunk_size=16)
    assert (await router.client.generate(random_prompt(99, 1), SAMPLING)).trace.placement == "remote"
    spare = await cluster.pod("decode")
    requests = [router.client.generate(random_prompt(900, seed), SAMPLING) for seed in range(3)]
    num_frames, checksums = itertools.count(), near.transport._checksums

    def kill_soon(*arguments):
        if next(num_frames) == 20:
            process.kill()
        return checksums(*arguments)

    near.transport._checksums, answers = kill_soon, asyncio.gather(*requests)
    await until(lambda: has_ended(process))
    router.router.fleet.add("decode", spare.address)
    await cluster.assert_undisturbed((await answers)[0], random_prompt(900, 0), SAMPLING)
    assert not near.stopped


@pytest.mark.parametrize(("limit", "value", "num_left"), [("_MAX_IDLE_PEERS", 1, 2), ("_MAX_IDLE_S", 0, 1)])
async def test_the_connections_that_were_used_longest_ago_are_closed(
    cluster, monkeypatch, limit, value, num_left
):
    monkeypatch.setattr(shard, limit, value)
    decode, *prefills = [await cluster.pod(role) for role in ("decode", "prefill", "prefill", "prefill")]
    for seed, prefill in enumerate([*prefills, prefills[0]]):
        router = await cluster.router(decode, prefill)
        assert (await router.client.generate(random_prompt(99, seed), SAMPLING)).trace.placement == "remote"
    assert len(decode.transport.shards.own._peers) == num_left


@pytest.fixture
def batches(monkeypatch):
    """The number of copies in each post of the pods in this process, which may post 8 at once."""
    sizes, post = [], agent.Agent.post

    def count(self, name, ours, *arguments, **options):
        sizes.append(len(ours))
        return post(self, name, ours, *arguments, **options)

    monkeypatch.setattr(agent.Agent, "post", count)
    for module in (peer, transport):
        monkeypatch.setattr(module, "MAX_COPIES", 8)
    return sizes


async def scattered_pod(cluster, monkeypatch, role, frame_pages, **settings):
    """No two of the pages that it hands out are neighbours."""
    allocator, start = Allocator.__init__, 2 + (role == "decode")

    def leave_gaps(self, *arguments):
        allocator(self, *arguments)
        starts = self._free_starts
        starts[:] = [each for offset in range(start) for each in starts[offset::start]]

    with monkeypatch.context() as patch:
        patch.setattr(Allocator, "__init__", leave_gaps)
        if frame_pages:
            page_bytes = 16 * KVShape(2, 2, 16, torch.bfloat16).slot_bytes  # heads are padded to 16
            patch.setattr(shard, "_HOST_FRAME_BYTES", frame_pages * page_bytes)
        return await cluster.pod(role, **settings)


@pytest.mark.parametrize(("decode_frame_pages", "num_moves"), [(6, 6), (3, 12)])
async def test_scattered_pages_take_no_more_copies_than_neighbours(
    cluster, network, batches, monkeypatch, decode_frame_pages, num_moves
):
    """The prompt has more frames than there are bays."""
    prefill = await scattered_pod(cluster, monkeypatch, "prefill", 6)
    decode = await scattered_pod(cluster, monkeypatch, "decode", decode_frame_pages)
    router, prompt = await cluster.router(prefill, decode), random_prompt(36 * 16)
    answer = await router.client.generate(prompt, SAMPLING)
    assert (answer.trace.placement, answer.trace.transferred_tokens) == ("remote", len(prompt) - 1)
    refused_reads = network == "TCP"
    assert batches == [decode.transport._copies_per_stretch[0]] * (refused_reads + num_moves)
    await cluster.assert_undisturbed(answer, prompt, SAMPLING)


@pytest.mark.parametrize("ranks", [(2, 1), (1, 2)], ids=str)
async def test_bays_carry_index_keys_between_pods_of_different_sizes(cluster, hybrid, monkeypatch, ranks):
    cluster.folder, greedy = hybrid, replace(SAMPLING, temperature=0)
    monkeypatch.setattr(transport, "MAX_COPIES", 0)
    scatter = mock.create_autospec(shard.NixlShard.scatter, side_effect=shard.NixlShard.scatter)
    monkeypatch.setattr(shard.NixlShard, "scatter", scatter)
    pods = [
        await scattered_pod(cluster, monkeypatch, role, None, tensor_parallel=size)
        for role, size in zip(("prefill", "decode"), ranks, strict=True)
    ]
    answer = await (await cluster.router(*pods)).client.generate(PROMPT, greedy)
    assert (answer.trace.transferred_tokens, scatter.call_count) == (len(PROMPT) - 1, ranks[1])
    assert answer.token_ids == (await cluster.undisturbed(PROMPT, greedy)).token_ids


async def test_with_no_bay_free_scattered_pages_move_in_batches(cluster, network, batches, monkeypatch):
    pods = [await scattered_pod(cluster, monkeypatch, role, None) for role in ("prefill", "decode")]
    for pod, _ in itertools.product(pods, range(bays.NUM_BAYS)):
        pod.transport._bays[0].take("another lease", 1)
    answer = await (await cluster.router(*pods)).client.generate(PROMPT, SAMPLING)
    assert (answer.trace.placement, answer.trace.transferred_tokens) == ("remote", len(PROMPT) - 1)
    assert (max(batches), sum(batches) >= 19 * pods[1].transport._copies_per_stretch[0]) == (8, True)
    await cluster.assert_undisturbed(answer, PROMPT, SAMPLING)


async def test_a_cancelled_transfer_frees_its_bays(cluster, batches, stuck, monkeypatch):
    pods = [await scattered_pod(cluster, monkeypatch, role, 6) for role in ("prefill", "decode")]
    request = asyncio.create_task((await cluster.router(*pods)).client.generate(PROMPT, SAMPLING))

    def num_held():
        return [sum(map(bool, pod.transport._bays[0]._holders.values())) for pod in pods]

    await until(lambda: num_held() == [2, 1])
    request.cancel()
    stuck.clear()
    await until(lambda: num_held() == [0, 0])


@pytest.mark.parametrize(("given", "used"), [(None, "on"), ("auto", "auto")])
async def test_cuda_ipc_reads_need_no_nvlink_unless_the_user_says_so(cluster, monkeypatch, given, used):
    name = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"
    monkeypatch.setenv(name, given or "")
    if not given:
        monkeypatch.delenv(name)
    await cluster.pod("decode")
    assert os.environ[name] == used
    modules = Path(agent.library().__file__).parents[1].glob("nixl_cu*.libs/ucx/libuct_cuda.so*")
    assert b"ENABLE_GET_ZCOPY" in next(modules).read_bytes()  # this UCX still has the setting


async def test_pods_with_different_transports_are_not_paired(cluster):
    prefill, decode = await cluster.pod("prefill", transfer="grpc"), await cluster.pod("decode")
    router = await cluster.router(decode, prefill)
    assert (await router.client.generate(PROMPT, SAMPLING)).trace.placement == "local"
    assert "transport grpc against nixl between native pools" in str(await router.get("/status"))


@pytest.mark.parametrize("settings", [{"page_size": 8}, {"kernels": "reference"}], ids=str)
async def test_a_pool_whose_pages_do_not_lie_together_is_refused(cluster, settings):
    with pytest.raises(
        SetupError, match="--transfer nixl needs Triton kernels, or native ones and a --page-size"
    ):
        await cluster.pod("decode", **settings)


async def test_a_missing_package_and_an_unusable_network_are_named(cluster, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "none_such")
    with pytest.raises(SetupError, match=r"NIXL could not start .* UCX_\*"):
        await cluster.pod("prefill")
    monkeypatch.setitem(sys.modules, agent.library().__name__, None)
    with pytest.raises(SetupError, match=r"needs the package nixl-cu1\d .*pip install"):
        agent.library.__wrapped__()
