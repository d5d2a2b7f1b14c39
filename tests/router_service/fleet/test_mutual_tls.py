"""Mutual TLS between routers and pods that the test can hold up, stop and start."""

import asyncio

import pytest
import trustme

from kvrelay import Sampling
from support.certificates import Secret, issue
from support.checkpoints import random_prompt
from support.cluster import until
from support.tiers import saved

OLD, NEW = trustme.CA(), trustme.CA()
SAMPLING = Sampling(max_tokens=9, ignore_eos=True, seed=1)


@pytest.mark.parametrize(
    ("at_pod", "at_router", "words"),
    [
        (issue(OLD), None, "or the caller has none"),
        (None, issue(OLD), "the pod speaks no TLS"),
        (issue(OLD), issue(NEW), "fails against --pod-tls-ca"),
        (issue(OLD), issue(NEW, [OLD, NEW]), "its --pod-tls-ca doesn't trust"),
        (issue(OLD, names=["other"]), issue(OLD), "lacks its caller's --pod-tls-name"),
    ],
)
async def test_a_router_says_once_why_it_and_a_pod_cant_shake_hands(
    cluster, tmp_path, caplog, at_pod, at_router, words
):
    name = ["other"] * ("name" in words)
    pod = await cluster.pod("decode", tls=at_pod and Secret(tmp_path, at_pod).tls(*name))
    router = await cluster.router(pod, tls=at_router and Secret(tmp_path, at_router).tls())
    (status,) = (await router.get("/status"))[1]["pods"]
    assert (status["ready"], words in status["error"]) == (False, True)
    assert [words in line for line in caplog.messages if "is not used" in line] == [True]


async def test_a_prefill_pod_sends_no_pages_to_a_decode_pod_of_another_authority(cluster, tmp_path, caplog):
    def tls(*arguments):
        return Secret(tmp_path, issue(*arguments)).tls()

    pods = await cluster.pod("prefill", tls=tls(OLD)), await cluster.pod("decode", tls=tls(NEW, [OLD, NEW]))
    router = await cluster.router(*pods, tls=tls(OLD, [OLD, NEW]))
    assert (await router.client.generate(random_prompt(99), SAMPLING)).trace.transferred_tokens == 0
    assert "failed: UNAVAILABLE: the pod hung up" in caplog.text


@pytest.mark.parametrize(("authority", "tier"), [(OLD, "peer"), (NEW, "")], ids=["ours", "another"])
async def test_a_pod_gives_its_cached_pages_only_to_a_peer_of_its_authority(
    cluster, tmp_path, caplog, authority, tier
):
    def tls(*arguments):
        return Secret(tmp_path, issue(*arguments)).tls()

    holder = await cluster.pod("decode", peer_cache="on", tls=tls(OLD))
    other = await cluster.pod("decode", peer_cache="on", tls=tls(authority, [OLD, NEW]))
    router, prompt = await cluster.router(holder, other, tls=tls(OLD, [OLD, NEW])), random_prompt(300)
    cold = await router.client.generate(prompt, SAMPLING)
    await saved(cluster)
    router.view(holder).num_sequences = 99  # so the prompt goes elsewhere
    answer = await router.client.generate(prompt, SAMPLING)
    assert (cold.trace.decode_pod, answer.trace.decode_pod) == (holder.address, other.address)
    assert (answer.trace.cache_tier, answer.choices) == (tier, cold.choices)
    assert ("the pod hung up" in caplog.text) == (not tier)


@pytest.mark.parametrize("transport", ["grpc", "auto", "nixl"], indirect=True)
@pytest.mark.usefixtures("transport")
async def test_a_new_authority_breaks_no_stream_and_later_connections_use_it(cluster, tmp_path):
    secret = Secret(tmp_path, issue(OLD))
    tls = secret.tls()
    prefill, decode = await cluster.pod("prefill", tls=tls), await cluster.pod("decode", tls=tls)
    router = await cluster.router(prefill, decode, tls=tls, chunk_size=32)

    prefill.allow(1)
    prompt = random_prompt(99)
    request = asyncio.create_task(router.client.generate(prompt, SAMPLING))
    await until(lambda: prefill.is_held)
    secret.replace(issue(NEW.create_child_ca(), [NEW]))
    assert tls.reload()
    prefill.allow(None)
    answer = await request
    assert (answer.trace.placement, answer.trace.migrations) == ("remote", 0)

    # The router's channel and the decode pod's idle one were both opened with the old files.
    await prefill.stop()
    await until(lambda: not router.view(prefill).ready)
    prefill = await cluster.pod("prefill", tls=secret.tls(), port=prefill.port)
    await until(lambda: router.view(prefill).ready)
    assert (await router.client.generate(random_prompt(99, 1), SAMPLING)).trace.placement == "remote"
    await cluster.assert_undisturbed(answer, prompt, SAMPLING)
