import asyncio

import pytest

from router_service.fleet.wakeups import Wakeups


@pytest.fixture
async def clock(monkeypatch):
    """The loop's time, which stands still unless a test moves it."""
    now = [0.0]
    monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: now[0])
    return now


def line_up(count):
    wakeups, futures = Wakeups(), [asyncio.Future() for _ in range(count)]
    for future in futures:
        wakeups.add(future)
    return futures


async def test_requests_wake_in_order_with_an_iteration_between_them(clock):
    first, cancelled, last = line_up(3)
    cancelled.cancel()
    await asyncio.sleep(0)
    assert (first.done(), last.done()) == (True, False)
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert last.done()


async def test_a_slow_iteration_is_made_up_for(clock):
    futures = line_up(100)
    clock[0] += 0.1
    await asyncio.sleep(0)
    assert all(future.done() for future in futures)
