"""The values for drafts."""

import pytest

from support.chart_parts import MODEL, container, parsed, refusal
from support.charts import render


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"mtp": True}, [True, None, None]),
        (
            {"draftModel": "/models/small", "draftQuantize": "none", "modelVolume": {"emptyDir": {}}},
            [False, "/models/small", "none"],
        ),
    ],
)
def test_both_kinds_of_pod_draft_alike(values, expected):
    objects = render(values=MODEL | values)
    for role in ("prefill", "decode"):
        flags = parsed(objects, role)
        assert [flags[flag] for flag in ("--mtp", "--draft-model", "--draft-quantize")] == expected
    assert not [
        word for word in container(objects, "router")["args"] if word.startswith(("--mtp", "--draft"))
    ]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"draftModel": "/models/small"}, "needs modelVolume"),
        ({"draftModel": "/data/small"}, "/draftModel"),
        ({"draftModel": "a/c", "mtp": True}, "not both"),
        ({"draftQuantize": "int4"}, "needs draftModel"),
        ({"decode": {"args": ["--mtp"]}}, "decode.args: both kinds of pod need the same --mtp"),
    ],
)
def test_a_value_that_cannot_work_is_refused(values, words):
    assert words in refusal(MODEL | values)
