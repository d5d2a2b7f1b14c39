import json

import pytest

from kvrelay.batch.entries import Request, read_entries
from kvrelay_core.errors import SetupError

CLEAN = {"custom_id": "é", "method": "POST", "url": "/v1/messages", "body": {"system": "a\u2028b"}}


def line(**changes):
    return json.dumps(CLEAN | changes, ensure_ascii=False).encode()


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + line() + b"\r\n",
        b"\n \t\r\n  " + line() + b"  \n\n",
        json.dumps(CLEAN, separators=(",", ":"), sort_keys=True).encode(),
        line(method="post", url="/messages/", note="the user's own"),
        line(method=None, body=CLEAN["body"] | {"stream": True, "stream_options": {"include_usage": True}}),
    ],
)
def test_a_line_as_other_tools_write_it_is_the_same_request(tmp_path, text):
    (tmp_path / "clean").write_bytes(line())
    (tmp_path / "other").write_bytes(text)
    (clean,), (other,) = read_entries(tmp_path / "clean"), read_entries(tmp_path / "other")
    assert (other.custom_id, other.content) == ("é", Request("/v1/messages", '{"system": "a\\u2028b"}'))
    assert other.digest == clean.digest


@pytest.mark.parametrize(
    ("text", "custom_id", "code", "words"),
    [
        (b'{"custom_id": "x', None, "invalid_json_line", "Unterminated string starting at column 15"),
        (line().decode().replace("\u2028", "").encode("cp1252"), None, "invalid_json_line", "not UTF-8"),
        (b"[" * 100_000, None, "invalid_json_line", "too deeply"),
        (b"[1]", None, "invalid_json_line", "not a JSON object"),
        (line(custom_id=None), None, "missing_required_parameter", "custom_id is missing"),
        (line(custom_id=["x"]), None, "invalid_custom_id", 'not ["x"]'),
        (line(custom_id="a"), None, "duplicate_custom_id", '"a" is already that of line 1'),
        (line(custom_id=0, method="GET"), 0, "invalid_method", 'must be POST, not "GET"'),
        (line(url="/v1/embeddings"), "é", "invalid_url", 'not "/v1/embeddings"'),
        (line(body="{}"), "é", "invalid_body", "must be a JSON object"),
    ],
    ids=range(10),
)
async def test_a_bad_line_gets_an_error_and_the_others_are_answered(
    desk, capsys, text, custom_id, code, words
):
    desk.source.write_bytes(b"\n".join([desk.line("a").encode(), b"", text, desk.line("b").encode()]))
    assert await desk.run() == 1
    first, bad, last = desk.results()
    assert (first["response"]["body"], last["response"]["body"]) == ({"prompt": "a"}, {"prompt": "b"})
    assert (bad["custom_id"], bad["response"]) == (custom_id, None)
    assert (bad["error"]["code"], bad["error"]["line"]) == (code, 3)
    assert words in bad["error"]["message"]
    (shown,) = (each for each in capsys.readouterr().err.splitlines() if each.startswith("line 3"))
    assert words in shown


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"\n", "it is empty"),
        (json.dumps([CLEAN], indent=2).encode(), "line 1: the line is not valid JSON"),
        (line().decode().encode("utf-16"), "line 1: the line is not UTF-8"),
    ],
    ids=["empty", "array", "utf-16"],
)
async def test_a_file_that_is_no_batch_gets_one_error_and_no_output(desk, text, words):
    desk.source.write_bytes(text)
    with pytest.raises(SetupError, match=f"is not a batch file.*{words}"):
        await desk.run()
    assert not desk.target.exists()
