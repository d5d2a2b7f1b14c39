"""Seeded schedules of requests and faults. A failure names its seed, and that seed always repeats it."""

import asyncio
import collections
import gc
import logging
import statistics
import sys

import pytest

from router_service.request import attempt, dispatch
from support.sim_traffic import WORKLOADS, serve
from support.sim_world import World, simulate


@pytest.fixture(autouse=True)
def quiet_and_impatient(monkeypatch):
    monkeypatch.setattr(attempt, "MAX_UNREAD_OUTPUTS", 6)
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(autouse=True)
def rare_collections():
    """`simulate` collects garbage after each schedule, so more collections inside one only cost time."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*usual)


async def client(world, name, seen):
    random = world.random
    prompt = [random.randrange(2)] * random.randrange(24) + random.choices(range(3), k=random.randint(1, 12))
    options = {
        "max_tokens": random.randint(1, 11),
        "n": random.choice([1, 1, 3]),
        "prompt_logprobs": random.choice([None, None, 0]),
        "stop": random.choice([(), ("ab",)]),
        "read_s": random.choice([0, 0, 0, 0.1]),
    }
    await asyncio.sleep(0.3 * random.random())
    try:
        async with asyncio.timeout(random.choice([None, None, None, 0.3 * random.random()])):
            done = await world.ask(world.routers[name], prompt, **options)
    except TimeoutError:
        seen["cancels"] += 1
    else:
        seen.update({done.trace.placement: 1, "migrations": done.trace.migrations})
        seen["log"] = hash((seen["log"], asyncio.get_running_loop().time(), done.usage.cached_tokens))


async def pod_fault(world, address, seen):
    random, pod = world.random, world.pods[address]
    await asyncio.sleep(0.5 * random.random())
    seen[kind := random.choice(["kills", "freezes", "drains", "cuts"])] += 1
    if kind == "cuts":
        world.network.cut(address, 0.2)
        return
    if kind == "drains":
        await asyncio.wait([world.tasks.create_task(pod.pod.drain())], timeout=0.1 * random.random())
    pod.kill(8 if kind == "freezes" else 0.01)
    await asyncio.sleep(random.random())
    world.start_pod(pod.role, address)


async def router_fault(world, clients, settings, seen):
    await asyncio.sleep(0.5 * world.random.random())
    world.network.cut("b", 8)  # first, so that no release gets out
    for task in (*clients, world.routers["b"].task):
        task.cancel()
    seen["dead routers"] += 1
    await world.start_router("b", **settings)


async def schedule(tasks, seed):
    windows = {0: (3,), 1: (9,), 2: (6, None), 3: (None, 2)}.get(seed % 13, (None,))
    world = World(
        tasks,
        seed,
        pool_tokens=(20, 32)[seed % 2] if all(windows) else (52, 96)[seed % 2],
        page_size=(1, 4, 4)[seed % 3],
        num_states=(0, 0, 0, 12, 40)[seed % 5],
        windows=windows,
        drafts=seed % 7 < 2,
        damage_chance=(seed % 11 < 3) * 0.2,
    )
    random, seen = world.random, collections.Counter()
    for role in ("prefill", "decode"):
        for index in range(random.randint(1, 2)):
            world.start_pod(role, f"{role}-{index}")
    settings = {"chunk_size": random.choice([None, 3, 8]), "local_prefill_tokens": 4}
    if seed % 4 == 3:  # by cost, with a gap target that sends a prompt away from live streams
        settings |= {"local_prefill_tokens": None, "itl_target_ms": 11}
    names = random.choice(["a", "ab"])
    for name in names:
        await world.start_router(name, **settings)

    clients = {
        name: [tasks.create_task(client(world, name, seen)) for _ in range(4 // len(names))] for name in names
    }
    victims = random.sample(list(world.pods), random.randint(1, min(3, len(world.pods))))
    faults = [tasks.create_task(pod_fault(world, address, seen)) for address in victims]
    if "b" in names and random.random() < 0.5:
        faults.append(tasks.create_task(router_fault(world, clients["b"], settings, seen)))
    await asyncio.wait([*faults, *(task for own in clients.values() for task in own)])
    await world.assert_settles()
    for pod in world.pods.values():
        seen.update(pauses=pod.pod.load.pauses, failed_transfers=pod.pod.meters.totals["transfer_failures"])
    return seen


@pytest.mark.parametrize("first", [0, 1000])
def test_a_thousand_schedules_end_with_every_token_right_and_every_page_free(first):
    seen = collections.Counter()
    for seed in range(first, first + 1000):
        try:
            seen.update(simulate(schedule, seed))
        except BaseException as error:
            error.add_note(f"in the schedule of seed {seed}")
            raise
    del seen["log"]
    assert len(seen) == 11
    assert min(seen.values()) > 100, seen


@pytest.mark.quick
def test_a_seed_repeats_its_schedule():
    first, second = ([simulate(schedule, seed) for seed in range(30)] for _ in range(2))
    assert first == second
    assert len({seen["log"] for seen in first}) > 25


async def crowd(tasks, num_pods, num_requests, costs):
    """A tenth of the prompts start alike, and all arrive faster than the pods' reports."""
    world = World(tasks, 0, pool_tokens=512)
    world.network.slowest["Watch"] = 0.5
    for index in range(num_pods):
        world.start_pod(("prefill", "decode")[index % 2], str(index))
    router, random = await world.start_router("a", local_prefill_tokens=4), world.random

    async def ask(number):
        await asyncio.sleep(random.random())
        prompt = ([1] * 24 if number % 10 == 0 else random.choices(range(3), k=24)) + random.choices(
            range(3), k=16
        )
        return (await world.ask(router, prompt, max_tokens=4)).trace

    traces = await asyncio.gather(*map(ask, range(num_requests)))
    await world.assert_settles()
    return traces, statistics.mean(costs)


def test_at_200_pods_the_load_is_even_and_a_placement_costs_a_few_calls_a_pod(monkeypatch):
    place, costs = dispatch.place, []

    def counted(*arguments, **options):
        calls = []
        sys.setprofile(lambda frame, event, argument: event == "call" and calls.append(1))
        placement = place(*arguments, **options)
        sys.setprofile(None)
        costs.append(len(calls))
        return placement

    monkeypatch.setattr(dispatch, "place", counted)
    _, quiet_cost = simulate(crowd, 200, 20, costs)
    costs.clear()
    traces, busy_cost = simulate(crowd, 200, 2000, costs)
    assert busy_cost < 1.2 * quiet_cost < 8 * 200
    for role in ("prefill_pod", "decode_pod"):
        counts = collections.Counter(getattr(trace, role) for trace in traces)
        assert len(counts) == 100
        assert max(counts.values()) <= 1.5 * 2000 / 100, role


def test_by_cost_long_documents_use_the_decode_pods_spare_time_and_the_desired_pods_suffice():
    workload = WORKLOADS["documents"]
    turns = workload.turns(2, 20)
    by_cost = serve(workload, turns, 2, 2)
    assert all(by_cost.on_target > serve(workload, turns, 2, 2, pinned).on_target for pinned in (64, 1024))
    starved = serve(workload, turns, 1, 1)
    assert starved.on_target < 0.9 <= serve(workload, turns, *starved.desired).on_target
