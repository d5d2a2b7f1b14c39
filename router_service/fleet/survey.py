"""Asks every pod for its load now, because its last report may be a step old and has no counters."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvrelay_core.errors import UnavailableError
from kvrelay_core.metrics import Occupancy
from kvrelay_core.report import Load
from kvrelay_core.settings import Role, RouterSettings
from router_service.fleet import sizing
from router_service.fleet.links import PodLink
from router_service.fleet.registry import PodView

_SIZING_PERIOD_S = 1.0


@dataclass(frozen=True)
class Reading:
    pod: PodView
    load: Load
    problem: str | None


async def survey(links: Mapping[PodView, PodLink], *, with_traffic: bool = False) -> list[Reading]:
    async def read(pod: PodView, link: PodLink) -> Reading:
        try:
            load = await link.current_load(with_traffic=with_traffic) if pod.info else pod.load
            return Reading(pod, load, pod.problem)
        except UnavailableError as error:
            return Reading(pod, pod.load, str(error))

    return await asyncio.gather(*(read(pod, link) for pod, link in links.items()))


def occupancy(readings: Sequence[Reading]) -> Occupancy:
    """The deployment as one worker. Every request holds its place on a decode pod from start to end."""
    decode = [(each.pod, each.load) for each in readings if each.pod.role == "decode" and not each.problem]
    on_their_way = sum(
        not (own.reported or request_id in pod.streaming or request_id in load.request_ids)
        for pod, load in decode
        for request_id, own in pod.assignments.items()
    )
    return Occupancy(
        running=sum(load.running for _, load in decode),
        waiting=sum(load.waiting for _, load in decode) + on_their_way,
        held_tokens=sum(load.pages.held * pod.page_size for pod, load in decode),
        total_tokens=sum(load.pages.total * pod.page_size for pod, load in decode),
    )


def desired_pods(settings: RouterSettings, readings: Sequence[Reading]) -> dict[Role, int]:
    """Empty while no decode pod answers, so that an autoscaler leaves the deployment as it is."""
    answered = [each for each in readings if each.load.traffic]  # a draining pod's load is still offered
    decode = [each.load for each in answered if each.pod.role == "decode"]
    prefill = [each.load for each in answered if each.pod.role == "prefill"]
    splits = any(each.pod.role == "prefill" for each in readings)
    return sizing.desired_pods(settings, decode, prefill, splits=splits) if decode else {}


class Sizer:
    """Gateways scrape many times a second, so one answer of `desired_pods` serves for a while."""

    def __init__(self, settings: RouterSettings, links: Mapping[PodView, PodLink]) -> None:
        self._settings, self._links = settings, links
        self._turn = asyncio.Lock()
        self._counts: dict[Role, int] = {}
        self._expiry = -math.inf

    async def counts(self) -> dict[Role, int]:
        async with self._turn:
            if time.monotonic() >= self._expiry:
                readings = await survey(self._links, with_traffic=True)
                self._counts = await asyncio.to_thread(desired_pods, self._settings, readings)
                self._expiry = time.monotonic() + _SIZING_PERIOD_S
            return self._counts
