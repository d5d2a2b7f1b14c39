"""Tiers behind real pods and routers: what is a hit, and what a bad tier costs."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvrelay import Sampling
from kvrelay_core.errors import SetupError
from kvrelay_core.page_hash import PageHashes
from kvrelay_core.settings import PodSettings
from kvrelay_core.tiers import TierReport
from kvtransfer.tiers import local, peers, tier
from kvtransfer.tiers.opening import check_tiers, namespace_of
from pod_engine.scheduler.tiering import Save
from support.checkpoints import random_prompt, with_tensors
from support.cluster import until
from support.engine import load
from support.tiers import empty_pools, read_only_disk, saved

PROMPT = random_prompt(300)
SAMPLING = Sampling(temperature=0, max_tokens=20, ignore_eos=True, logprobs=2)


@pytest.fixture
async def on_disk(cluster, tmp_path):
    """A pod with PROMPT on its disk alone, its disk tier, and a function that asks again."""
    pod = await cluster.pod("decode", disk_cache=tmp_path / "cache")
    router = await cluster.router(pod)
    cold = await router.client.generate(PROMPT, SAMPLING)
    await empty_pools(cluster)

    async def again():
        answer = await router.client.generate(PROMPT, SAMPLING)
        assert answer.choices == cold.choices
        return answer.trace.cache_tier, answer.usage.cached_tokens

    again.router, again.cold = router, cold
    return pod, pod.pod.tiers.local[0], again


def change(disk, statement):
    with contextlib.closing(sqlite3.connect(disk.store._database.path)) as connection, connection:
        connection.execute(statement)


async def test_a_repeat_a_next_turn_and_a_shared_start_hit_and_another_salt_misses(cluster, on_disk):
    _, _, again = on_disk
    assert await again() == ("disk", 288)
    assert await again() == ("", 288)
    turn = (*PROMPT, *again.cold.token_ids, 1, 2, 3)
    for prompt, salt, expected in [
        (turn, None, 304),
        ((*PROMPT[:200], 9, 9), None, 192),
        (PROMPT, "other", 0),
    ]:
        await empty_pools(cluster)
        answer = await again.router.client.generate(prompt, replace(SAMPLING, cache_salt=salt))
        assert (answer.usage.cached_tokens, answer.trace.cache_tier) == (expected, "disk" * bool(expected))
        await cluster.assert_undisturbed(answer, prompt, SAMPLING)
    metrics = await again.router.metrics()
    assert metrics("kvrelay_pod_tier_hit_tokens_total", tier="disk") == 288 + 304 + 192
    assert 0 < metrics("kvrelay_pod_tier_bytes") < metrics("kvrelay_pod_tier_budget_bytes")


@pytest.mark.parametrize(("pool_tokens", "rests"), [(4096, True), (512, False)])
async def test_a_save_rests_for_the_sake_of_steps_unless_its_pages_are_at_risk(
    cluster, monkeypatch, pool_tokens, rests
):
    for name, value in {"_PACED_BYTES": 1, "_REST_PER_WORK": 1e9, "_MAX_REST_S": 1e3}.items():
        monkeypatch.setattr(local, name, value)
    pod = await cluster.pod("decode", host_cache_mib=16, kv_cache_tokens=pool_tokens)
    pod.pod.info, store = replace(pod.pod.info, shares_cores=True), pod.pod.tiers.local[0].store
    await (await cluster.router(pod)).client.generate(PROMPT, SAMPLING)
    await until(lambda: store._entries if rests else not pod.pod.tiers._saving)
    assert len(store._entries) == 1 if rests else len(store._entries) > 18


async def test_prompts_that_follow_each_other_through_a_full_pool_are_all_saved(cluster):
    pod = await cluster.pod("decode", host_cache_mib=16, kv_cache_tokens=320)
    router, sampling = await cluster.router(pod), replace(SAMPLING, max_tokens=1)
    prompts = [random_prompt(300, seed) for seed in range(4)]
    cold = await asyncio.gather(*(router.client.generate(each, sampling) for each in prompts))
    await empty_pools(cluster)
    warm = await asyncio.gather(*(router.client.generate(each, sampling) for each in prompts))
    assert [(each.choices, each.usage.cached_tokens) for each in warm] == [
        (each.choices, 288) for each in cold
    ]


@pytest.mark.parametrize(
    "damage",
    [
        "data = zeroblob(length(data))",
        "data = substr(data, 2)",
        "(data, checksum) = (SELECT data, checksum FROM blocks ORDER BY id)",
        "data = NULL, checksum = 7",
    ],
)
async def test_a_damaged_short_or_foreign_entry_is_a_miss_and_is_replaced(cluster, on_disk, caplog, damage):
    _, disk, again = on_disk
    change(disk, f"UPDATE blocks SET {damage} WHERE id = (SELECT id FROM entries WHERE rank = 5 << 8)")
    assert await again() == ("disk", 5 * 16)
    assert "an entry is damaged, short or foreign" in caplog.text
    await empty_pools(cluster)
    assert await again() == ("disk", 288)


@pytest.mark.parametrize("fault", ["vanished", "garbage"])
async def test_a_bad_disk_fails_no_request(cluster, on_disk, tmp_path, caplog, monkeypatch, fault):
    _, disk, again = on_disk
    monkeypatch.setitem(tier._PAUSE_S, "failed", 0)
    if fault == "vanished":
        await disk._call(lambda: shutil.rmtree(tmp_path / "cache"))
    else:
        await disk._call(lambda: disk.store._database.path.write_bytes(b"not a database" * 9999))
    assert await again() == ("", 0)
    await empty_pools(cluster)
    assert ("is damaged" in caplog.text) == (fault == "garbage")
    assert await again() == ("disk", 288)


async def test_a_read_only_disk_still_gives_hits(cluster, on_disk, caplog):
    _, _, again = on_disk
    with read_only_disk():
        for _ in range(2):
            assert await again() == ("disk", 288)
            await empty_pools(cluster)
    assert "readonly database" in caplog.text


async def test_a_prefix_that_is_too_large_to_be_of_use_pushes_out_no_other(cluster, hybrid, caplog):
    cluster.folder = hybrid
    pod = await cluster.pod("decode", host_cache_mib=16)
    router, (host,) = await cluster.router(pod), pod.pod.tiers.local
    host.store.capacity_bytes = host._blocks.prefix_bytes(5)
    await router.client.generate(PROMPT, SAMPLING)
    await saved(cluster)
    assert host.store.used_bytes == 0
    assert "too large for --host-cache-mib" in caplog.text


@contextlib.contextmanager
def hung(disk):
    gate = threading.Event()
    disk._thread.submit(gate.wait)
    try:
        yield
    finally:
        gate.set()


async def test_a_request_that_waits_for_the_disk_holds_up_no_other_and_can_be_cancelled(
    cluster, on_disk, monkeypatch
):
    pod, disk, again = on_disk
    monkeypatch.setattr(tier, "_PATIENCE_S", 999)
    with hung(disk):
        waiting, doomed = asyncio.create_task(again()), asyncio.create_task(again())
        await until(lambda: len(pod.pod.tiers._restores) == 2)
        await again.router.client.generate(random_prompt(99, seed=5), SAMPLING)
        doomed.cancel()
        await until(lambda: len(pod.pod.tiers._restores) == 1)
        assert not waiting.done()
    assert await waiting == ("disk", 288)
    await cluster.idle()


async def test_prompts_that_come_together_read_their_shared_start_once_and_then_their_own_ends(
    cluster, on_disk, monkeypatch
):
    pod, disk, again = on_disk
    monkeypatch.setattr(tier, "_PATIENCE_S", 999)
    prompts = [(*PROMPT[:256], *random_prompt(49, seed)) for seed in (1, 2, 3)]
    cold = [await again.router.client.generate(each, SAMPLING) for each in prompts]
    await empty_pools(cluster)
    disk.hit_tokens = 0
    with hung(disk):
        asking = asyncio.gather(*(again.router.client.generate(each, SAMPLING) for each in prompts))
        await until(lambda: len(pod.pod.tiers._restores) == 3)
    assert [(each.choices, each.usage.cached_tokens) for each in await asking] == [
        (each.choices, 304) for each in cold
    ]
    assert disk.hit_tokens == 256 + 3 * 48


async def test_a_read_is_allowed_its_share_of_the_prefixs_computing_and_is_not_blamed_for_a_queue(
    cluster, hybrid, monkeypatch
):
    cluster.folder = hybrid
    pod = await cluster.pod("decode", host_cache_mib=16)
    await (await cluster.router(pod)).client.generate(PROMPT, SAMPLING)
    await saved(cluster)
    (host,), blocks, limits, clock = pod.pod.tiers.local, pod.pod.tiers._blocks, [], [0.0]
    keys = blocks.keys_of(Save(PageHashes(PROMPT, 16).first(18), {18}))[:-1]

    async def in_a_second(fetch, limit_s):
        limits.append(limit_s)
        found = await fetch
        clock[0] += 1
        return found

    monkeypatch.setattr(tier, "asyncio", SimpleNamespace(wait_for=in_a_second))
    monkeypatch.setattr(tier, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(tier, "_MIN_TIMED_BYTES", 0)
    monkeypatch.setattr(host, "_compute_ms", lambda num_pages: 1000 * num_pages)
    await asyncio.gather(*(host.read(keys, 18) for _ in range(8)))
    assert limits == [1 + 18 * turn for turn in range(1, 9)]
    assert host._best_byte_ms == pytest.approx(1000 / blocks.prefix_bytes(18))

    # A state may take longer to read than one page does to compute, and a peer still gets it.
    await empty_pools(cluster)
    monkeypatch.setattr(host, "_compute_ms", lambda num_pages: 60 * num_pages)
    assert not host.beats_computing(1)
    for key in (keys[0], keys[-1]):
        assert [piece async for piece in pod.pod.tiers.pieces([key])]


async def test_a_disk_that_hangs_is_given_up_and_then_passed_over(cluster, on_disk, monkeypatch, caplog):
    pod, disk, again = on_disk
    monkeypatch.setattr(tier, "_PATIENCE_S", 0.01)
    with hung(disk):
        assert await again() == ("", 0)
    assert "no answer in the time that computing would take" in caplog.text
    await empty_pools(cluster)
    assert again.router.view(pod).tiers["disk"].token_ms == float("inf")
    assert await again() == ("", 0)


async def test_a_tier_that_is_slower_than_computing_is_passed_over_until_it_is_timed_again(cluster, on_disk):
    _, disk, again = on_disk
    for _ in range(4):
        disk._time(byte_ms=1.0)
    disk._timed_at = float("inf")
    assert await again() == ("", 0)
    disk._timed_at = float("-inf")
    await empty_pools(cluster)
    assert await again() == ("disk", 288)


async def test_a_prompt_goes_to_the_pod_whose_tier_has_it_unless_that_tier_is_slow(cluster):
    pods = [await cluster.pod("decode", host_cache_mib=4) for _ in range(2)]
    router = await cluster.router(*pods)
    first = (await router.client.generate(PROMPT, SAMPLING)).trace.decode_pod
    await empty_pools(cluster)
    trace = (await router.client.generate(PROMPT, SAMPLING)).trace
    assert (trace.decode_pod, trace.cache_tier) == (first, "host")
    await empty_pools(cluster)
    (view,) = (view for view in router.router.registry.pods if view.address == first)
    view.tiers["host"].apply(TierReport("host", token_ms=1e6))
    assert (await router.client.generate(PROMPT, SAMPLING)).trace.decode_pod != first


async def test_ranks_restore_their_own_parts_of_pages_and_states(cluster, hybrid, tmp_path):
    cluster.folder, cluster.settings = hybrid, {"tensor_parallel": 2, "disk_cache": tmp_path}
    cold = await (await cluster.router(await cluster.pod("decode"))).client.generate(PROMPT, SAMPLING)
    await saved(cluster)
    warm = await (await cluster.router(await cluster.pod("decode"))).client.generate(PROMPT, SAMPLING)
    assert (warm.choices, warm.usage.cached_tokens, warm.trace.cache_tier) == (cold.choices, 288, "disk")


@pytest.mark.parametrize("fault", [None, "damaged", "dead", "other kernels"])
async def test_a_prefill_pod_fetches_what_a_decode_pod_has(cluster, monkeypatch, caplog, fault):
    holder = await cluster.pod("decode", peer_cache="on", secret="s")
    cold = await (await cluster.router(holder, secret="s")).client.generate(PROMPT, SAMPLING)
    kernels = {"kernels": "reference"} if fault == "other kernels" else {}
    prefill = await cluster.pod("prefill", peer_cache="on", secret="s", **kernels)
    router = await cluster.router(
        prefill, holder, decode := await cluster.pod("decode", secret="s"), secret="s"
    )
    await saved(cluster)
    router.view(holder).num_sequences = 99  # so the prompt goes elsewhere
    if fault == "damaged":
        cut = peers.cut
        monkeypatch.setattr(
            peers, "cut", lambda index, block: cut(index, block._replace(data=block.data[::-1]))
        )
    elif fault == "dead":
        holder.pod.info = replace(
            holder.pod.info, peer_namespace=""
        )  # as if it had restarted without the flag
    answer = await router.client.generate(PROMPT, SAMPLING)
    assert (answer.trace.decode_pod, answer.trace.placement) == (decode.address, "remote")
    assert (answer.trace.cache_tier, answer.usage.cached_tokens) == (("", 0) if fault else ("peer", 288))
    assert kernels or answer.choices == cold.choices
    assert {"damaged": "its checksum differs", "dead": "without --peer-cache"}.get(fault, "") in caplog.text


def test_all_that_changes_the_bits_changes_the_namespace_and_nothing_else_does(tiny, tmp_path):
    def nudge(tensors):
        tensors["model.norm.weight"] += 1

    changes = [{}, {"dtype": "float32"}, {"quantize": "int8"}, {"page_size": 32}, {"kv_cache_dtype": "int8"}]
    changes += [{"kernels": "reference"}, {"isa": "portable"}]
    namespaces = [namespace_of(load(tiny, **own)) for own in changes]
    namespaces.append(namespace_of(load(with_tensors(tiny, tmp_path / "other", nudge))))
    for layout in ("gptq", "gptq_v2"):  # their zero points differ by one
        copy = shutil.copytree(tiny, tmp_path / layout)
        (copy / "quantize_config.json").write_text(json.dumps({"bits": 4, "checkpoint_format": layout}))
        namespaces.append(namespace_of(load(copy)))
    assert len(set(namespaces)) == len(namespaces)
    assert namespace_of(load(tiny, threads=2, kv_cache_tokens=512, transfer="grpc")) == namespaces[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"disk_cache_mib": 5}, "needs --disk-cache"),
        ({"host_cache_mib": 2**30}, "MiB of available memory"),
        ({"disk_cache": Path("~nobody-here/cache")}, "~nobody-here names no home"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        check_tiers(PodSettings(**settings))
