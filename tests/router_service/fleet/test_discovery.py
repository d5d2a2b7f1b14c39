import asyncio
import socket

import pytest

from kvrelay import Sampling
from router_service.fleet import discovery
from support.checkpoints import random_prompt
from support.cluster import until

SAMPLING = Sampling(max_tokens=30, seed=1, ignore_eos=True)


@pytest.fixture
def records(monkeypatch):
    """The addresses of pods.test, and how often it was looked up."""

    class Records(list):
        lookups = 0

    def resolve(host, port, *arguments, **options):
        if host != "pods.test":
            return real(host, port, *arguments, **options)
        records.lookups += 1
        if not records:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [found for address in records for found in real(address, port, *arguments, **options)]

    records, real = Records(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(discovery, "_PERIOD_S", 0.01)
    return records


class Name:
    role = "decode"

    def __init__(self, port):
        self.address = f"dns:///pods.test:{port}"


def addresses(router):
    return {pod.address: pod.ready for pod in router.router.registry.pods}


async def after_lookups(records, count):
    target = records.lookups + count
    await until(lambda: records.lookups > target)


async def test_pods_in_both_families_are_followed_as_they_come_and_go(cluster, records, caplog):
    first = await cluster.pod("decode")
    router = await cluster.router(Name(first.port))
    await after_lookups(records, 3)
    assert (router.router.ready, caplog.text.count("Cannot resolve pods.test (--decode)")) == (False, 1)

    second = await cluster.pod("decode", host="::1", port=first.port)
    records += ["127.0.0.1", "::1"]
    await until(lambda: addresses(router) == {first.address: True, f"[::1]:{first.port}": True})
    answers = [await router.client.generate(random_prompt(9, seed), SAMPLING) for seed in range(2)]
    assert {answer.trace.decode_pod for answer in answers} == {first.address, second.address}

    await first.stop()
    await until(lambda: addresses(router) == {first.address: False, second.address: True})
    records.remove("127.0.0.1")
    await until(lambda: addresses(router) == {second.address: True})


async def test_dns_neither_sends_work_to_a_draining_pod_nor_cuts_its_streams_short(cluster, records):
    first = await cluster.pod("decode")
    second = await cluster.pod("decode", host="127.0.0.2", port=first.port)
    records += ["127.0.0.1", "127.0.0.2"]
    router, gate = await cluster.router(Name(first.port)), first.hold_at(5)
    asking = asyncio.create_task(router.client.generate([5], SAMPLING))
    await until(lambda: first.is_held)
    draining = asyncio.create_task(first.pod.drain())
    await until(lambda: not router.view(first).ready)
    for _ in range(2):
        assert (await router.client.generate([5], SAMPLING)).trace.decode_pod == second.address
    records.remove("127.0.0.1")
    await after_lookups(records, 40)
    gate.set()
    await draining
    assert ((await asking).trace.decode_pod, (await asking).trace.migrations) == (first.address, 0)


async def test_a_pod_that_works_outlasts_a_dns_outage_but_not_a_long_absence(cluster, records):
    first = await cluster.pod("decode")
    second = await cluster.pod("decode", host="127.0.0.2", port=first.port)
    records.append("127.0.0.1")
    router = await cluster.router(Name(first.port))
    gate = first.hold_at(5)
    asking = asyncio.create_task(router.client.generate([5], SAMPLING))
    await until(lambda: first.is_held)
    records.clear()
    await after_lookups(records, 40)
    assert addresses(router) == {first.address: True}
    records.append("127.0.0.2")
    answer = await asking
    gate.set()
    assert (addresses(router), answer.trace.migrations) == ({second.address: True}, 1)
    await cluster.assert_undisturbed(answer, [5], SAMPLING)


async def test_one_pod_under_two_addresses_is_used_once(cluster):
    pod = await cluster.pod("decode")
    router = await cluster.router(pod)
    twin = router.router.fleet.add("decode", f"[::ffff:127.0.0.1]:{pod.port}")
    await until(lambda: twin.info)
    assert twin.problem == f"it is the same pod as {pod.address}"


async def test_the_systems_own_resolver_is_asked(cluster):
    pod = await cluster.pod("decode")
    name = Name(pod.port)
    name.address = f"dns:///localhost:{pod.port}"
    assert (await (await cluster.router(name)).client.generate([5], SAMPLING)).trace.decode_pod == pod.address
