import asyncio
import email.utils
import time

import pytest
from aiohttp import web

from kvrelay.batch import sender
from kvrelay_core.errors import SetupError
from support.cluster import until
from support.processes import free_port


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the sender asks to sleep for. It doesn't get them."""
    waits = []

    class Hurried:
        timeout = asyncio.timeout

        async def sleep(seconds):
            waits.append(seconds)

    monkeypatch.setattr(sender, "asyncio", Hurried)
    return waits


def in_turn(*replies):
    """Gives these, and then the usual answer. A reply of None breaks the connection."""
    left = list(replies)

    async def reply(request):
        if not left:
            return None
        if (each := left.pop(0)) is None:
            request.transport.abort()
        return each

    return reply


def busy(status, retry_after):
    return web.json_response(
        {"error": {"message": "later"}}, status=status, headers={"Retry-After": retry_after}
    )


async def test_a_busy_or_restarting_server_is_waited_for_as_long_as_it_asks(desk, waits):
    date = email.utils.formatdate(time.time() + 10_000, usegmt=True)
    desk.before["a"] = in_turn(busy(429, "7"), busy(503, "3"), None, busy(429, date), busy(502, "soon"))
    desk.write("a")
    assert await desk.run(retry_s=600) == 0
    assert (desk.answers(), waits) == ([("a", "a")], [7, 3, 1, pytest.approx(10_000, abs=300), 1])


async def test_a_server_that_stays_away_stops_the_run_but_a_full_one_does_not(desk, waits):
    desk.before = {"a": in_turn(busy(429, "1"), busy(429, "1")), "b": in_turn(busy(503, "1"))}
    desk.write("a", "b", "c")
    with pytest.raises(SetupError, match=r"HTTP 503: later\. 1 of 3 are answered in .* resumes"):
        await desk.run(concurrency=1, retry_s=0)
    assert (desk.answers(), desk.prompts) == ([("a", "a")], ["a", "a", "a", "b"])


async def test_a_request_that_alone_breaks_or_hangs_or_is_redirected_fails_alone(desk):
    async def hang(request):
        await asyncio.Event().wait()

    moved = web.Response(status=307, text="moved", headers={"Location": "/v1/completions"})
    desk.before = {"a": in_turn(None), "b": in_turn(moved), "hangs": hang}
    desk.write("a", "b", "c")
    assert await desk.run() == 2
    codes = [each["error"] and each["error"]["code"] for each in desk.results()]
    assert codes == ["connection_error", "unexpected_reply", None]
    desk.write("c", "hangs")
    assert await desk.run(timeout_s=0.01) == 1
    assert desk.results()[1]["error"]["code"] == "request_timeout"


async def test_no_more_requests_run_at_once_than_asked(desk):
    names, finished = [str(each) for each in range(12)], []

    async def hold(request):
        await until(lambda: len(desk.prompts) >= min(len(finished) + 3, len(names)))
        assert len(desk.prompts) - len(finished) <= 3
        finished.append(request)

    desk.before = dict.fromkeys(names, hold)
    desk.write(*names)
    assert await desk.run(concurrency=3) == 0


async def test_no_server_gets_one_line_without_the_password_and_a_finished_batch_needs_none(desk):
    desk.write("a")
    await desk.run()
    desk.url = f"me:secret@127.0.0.1:{free_port()}"
    assert await desk.run() == 0
    desk.write("a", "b")
    with pytest.raises(SetupError, match=r"HTTP port at http://127.0.0.1:\d+ \(--url\): .*refused"):
        await desk.run()
    assert desk.answers() == [("a", "a")]
