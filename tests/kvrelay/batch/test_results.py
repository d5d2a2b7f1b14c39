import asyncio
import os
import random

import pytest
from aiohttp import web

from kvrelay.batch.entries import read_entries
from kvrelay.batch.results import Response, open_results
from kvrelay_core.errors import SetupError
from support.cluster import until

# As format 1 was released. Every later version must resume it.
FORMAT_1 = (
    '{"id": "batch_req_kvrelay1_3f277fa83270c61eda9eab337431785c", "custom_id": "a", '
    '"response": {"status_code": 200, "request_id": "", "body": {"prompt": "earlier"}}, "error": null}\n'
)


async def test_a_run_that_ended_at_any_byte_resumes_with_only_what_is_missing(desk):
    names = ["a", "b", "c"]
    desk.write(*names)
    await desk.run()
    whole, draws = desk.target.read_bytes(), random.Random(0)
    size = len(whole) // 3
    for end in [0, 1, size - 2, size - 1, size, size + 1, *draws.sample(range(len(whole)), 6), len(whole)]:
        order = draws.sample(range(3), 3)
        desk.target.write_bytes(b"".join(whole.splitlines(keepends=True)[each] for each in order)[:end])
        desk.prompts.clear()
        assert await desk.run() == 0
        assert sorted(desk.prompts) == sorted(names[each] for each in order[(end + 1) // size :])
        assert desk.target.read_bytes() == whole
    assert sorted(desk.target.parent.iterdir()) == [desk.source, desk.target]


async def test_a_file_of_format_1_is_resumed(desk):
    desk.write("a", "b")
    desk.target.write_text(FORMAT_1)
    await desk.run()
    assert desk.answers() == [("a", "earlier"), ("b", "b")]


async def test_errors_are_tried_again_and_replaced_and_new_lines_are_run(desk):
    async def refuse(request):
        return web.json_response({"error": {"message": "no", "type": "server_error"}}, status=500)

    desk.before["b"] = refuse
    desk.source.write_text("\n".join([desk.line("a"), desk.line("b"), desk.line("c")[:-1]]))
    assert (await desk.run(), await desk.run(), len(desk.results())) == (2, 2, 3)
    desk.before, desk.prompts = {}, []
    desk.write("new", "a", "b", "c")
    assert await desk.run() == 0
    assert sorted(desk.prompts) == ["b", "c", "new"]
    assert desk.answers() == [(name, name) for name in ("new", "a", "b", "c")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("My notes", "line 1 is not a result"),
        ('{"half": "of another file', "line 1 is not a result"),
        ('{"id": "batch_req_123", "custom_id": "a", "response": {}, "error": null}\n', "line 1 is not"),
        (f"{FORMAT_1}My notes", "line 2 is not a result"),
        (f"{FORMAT_1[:50]}\n{FORMAT_1}", "line 1 is not a result"),
        (FORMAT_1.replace("kvrelay1", "kvrelay2"), "has results of format 2"),
    ],
    ids=range(6),
)
async def test_a_file_that_is_not_its_own_is_left_as_it_is(desk, text, words):
    desk.write("a")
    desk.target.write_text(text)
    with pytest.raises(SetupError, match=words):
        await desk.run()
    assert (desk.target.read_text(), desk.prompts) == (text, [])


async def test_an_answer_to_a_request_that_has_changed_is_neither_reused_nor_lost(desk):
    desk.source.write_text(desk.line("a", body={"prompt": "changed"}))
    desk.target.write_text(FORMAT_1)
    with pytest.raises(SetupError, match="from another batch: line 1 answers a request, 'a'"):
        await desk.run()
    assert desk.target.read_text() == FORMAT_1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (os.link, "the same file"),
        (os.symlink, "the same file"),
        (lambda _, target: os.mkfifo(target), "must be a regular file"),
        (lambda _, target: target.symlink_to("no/folder"), "cannot write .* No such file"),
    ],
)
async def test_an_output_that_cannot_be_one_is_refused(desk, make, words):
    desk.write("a")
    make(desk.source, desk.target)
    with pytest.raises(SetupError, match=words):
        await desk.run()
    assert desk.source.read_text() == f"{desk.line('a')}\n"


async def test_results_end_in_the_order_of_their_requests_behind_a_link_and_with_their_mode(desk):
    async def wait_for_the_others(request):
        await until(lambda: desk.target.read_text().count("\n") == 2)

    desk.before["a"] = wait_for_the_others
    desk.write("a", "b", "c")
    (real := desk.target.with_name("real")).touch(0o640)
    desk.target.symlink_to(real)
    await desk.run()
    assert desk.answers() == [("a", "a"), ("b", "b"), ("c", "c")]
    assert (desk.target.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize("is_rewritten", [False, True])
async def test_a_second_run_is_kept_out(desk, is_rewritten):
    desk.write("a", "b")
    entries = list(read_entries(desk.source))
    with open_results(desk.target, desk.source) as results:
        for entry in entries:
            results.add(entry, Response(200, "", {}), None)
        if is_rewritten:
            await asyncio.to_thread(results.sort, [entry.digest for entry in reversed(entries)])
        with pytest.raises(SetupError, match="another kvrelay batch is writing"):
            await desk.run()
