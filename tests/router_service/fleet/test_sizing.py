from dataclasses import replace

import pytest

from kvrelay_core.report import Load, PageCounts, Traffic
from kvrelay_core.settings import RouterSettings
from router_service.fleet.sizing import desired_pods

POD = Load(decode_step_ms=10, decode_row_ms=5, prefill_token_ms=1, traffic=Traffic())
TARGETS = RouterSettings(local_prefill_tokens=0, ttft_target_ms=2000, itl_target_ms=55)  # of ten rows


def evenly(rate, num_tokens):
    ages = tuple(1000 * index / rate for index in range(round(60 * rate)))
    return ages, (num_tokens,) * len(ages)


def test_an_idle_or_unmeasured_fleet_needs_one_pod_of_each_role_that_it_has():
    for pod in (POD, Load(traffic=Traffic(*evenly(5, 500), *evenly(5, 50)))):
        assert desired_pods(RouterSettings(), [pod] * 3, [pod] * 3, splits=True) == {
            "prefill": 1,
            "decode": 1,
        }
        assert desired_pods(RouterSettings(), [pod] * 3, [], splits=False) == {"prefill": 0, "decode": 1}


@pytest.mark.parametrize(("rate", "needed"), [(1.5, 1), (2.5, 2), (9, 5), (91, 48)])
def test_prefill_pods_follow_the_prompts_however_many_pods_there_are_now(rate, needed):
    """A prompt takes a pod 510 ms. The last row has so many that only every other one is replayed."""
    busy = replace(POD, traffic=Traffic(*evenly(rate, 500)))
    for prefill in ([busy], [busy, POD, POD]):
        counts = desired_pods(TARGETS, [POD], prefill, splits=True)
        assert counts == {"prefill": pytest.approx(needed, rel=0.05), "decode": 1}


@pytest.mark.parametrize(
    ("limits", "needed"), [({}, 3), ({"running": 1, "pages": PageCounts(total=100, held=50)}, 4)]
)
def test_decode_pods_follow_the_streams_that_fit_the_gap_target_and_the_pool(limits, needed):
    """With ten rows a step, 28 streams are live. With two, steps are shorter, and 8 are."""
    busy = replace(POD, traffic=Traffic((), (), *evenly(5, 100)), **limits)
    assert desired_pods(TARGETS, [busy], [POD], splits=True) == {"prefill": 1, "decode": needed}


def test_targets_that_no_fleet_could_meet_do_not_ask_for_endless_pods():
    busy = replace(POD, traffic=Traffic(*evenly(1, 500), *evenly(1, 100)))
    settings = RouterSettings(ttft_target_ms=1, itl_target_ms=1)
    assert desired_pods(settings, [busy], [POD], splits=True) == {"prefill": 1, "decode": 1}


def test_pods_that_have_never_had_two_rows_do_not_make_rows_look_free():
    busy, idle = replace(POD, traffic=Traffic((), (), *evenly(5, 100))), replace(POD, decode_row_ms=0)
    assert desired_pods(TARGETS, [busy, idle, idle], [POD], splits=True)["decode"] == 3


def test_a_bursts_streams_need_fewer_pods_if_its_prompts_queue():
    def desired(prompt_tokens):
        ages = tuple(1000.0 - index for index in range(40))
        prompts, streams = Traffic(ages, (prompt_tokens,) * 40), Traffic((), (), ages, (2,) * 40)
        pods = [replace(POD, traffic=streams)], [replace(POD, traffic=prompts)]
        return desired_pods(TARGETS, *pods, splits=True)

    assert [desired(1), desired(40)] == [{"prefill": 1, "decode": 4}, {"prefill": 1, "decode": 1}]
