"""Gathers a request's routed experts as its pods send them, and gives each choice's as a .npy file."""

import io
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from numpy.lib import format as npy

from kvrelay_core.api import Sampling
from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.request import PromptRoutes, SamplingParams, Token

# For DeepSeek V3 these are 256 MB. On their way into a JSON reply they take six times that, which still fits
# the 2 GiB that the Helm chart gives a router.
_MAX_REPEATED_ROWS = 1 << 19


def settle_routes(sampling: Sampling, *, are_kept: bool) -> Sampling:
    """With a `routed_experts_prompt_start` exactly if the answer is to have routes. 0 asks for nothing."""
    start, wanted = sampling.routed_experts_prompt_start, sampling.return_routed_experts
    if not are_kept and (wanted or start):
        name = "return_routed_experts" if wanted else "routed_experts_prompt_start"
        raise InvalidRequestError(
            f"{name} asks for routed experts, which this server was not started to return"
        )
    settled = (start or 0) if are_kept and wanted is not False else None
    return sampling if settled == start else replace(sampling, routed_experts_prompt_start=settled)


def check_repeats(prompt_lengths: Iterable[int], params: SamplingParams) -> None:
    """Every choice's array has its prompt's rows again. All the prompts of one body count together."""
    start = params.routed_experts_prompt_start
    num_rows = 0 if start is None else sum(length - start for length in prompt_lengths)
    if (params.n - 1) * num_rows > _MAX_REPEATED_ROWS:
        raise InvalidRequestError(
            f"n must be at most {_MAX_REPEATED_ROWS // num_rows + 1}, not {params.n}, when choices repeat "
            f"the routed experts of {num_rows} prompt tokens; routed_experts_prompt_start skips some"
        )


class RouteLog:
    """A token brings the routes of the one before it, so those of a dropped token are dropped with it."""

    def __init__(self, *, skips_whole_prompt: bool) -> None:
        self._skips_whole_prompt = skips_whole_prompt
        self._prompt: list[PromptRoutes] = []
        self._answers = defaultdict[int, list[bytes]](list)  # by choice

    def add_prompt(self, routes: PromptRoutes) -> None:
        self._prompt.append(routes)

    def forget_prompt(self) -> None:
        self._prompt.clear()

    def add_token(self, token: Token) -> None:
        self._answers[token.choice].append(token.routes)

    def take(self, choice: int) -> bytes:
        """Once the choice has ended."""
        # The first token brings the routes of the prompt's last.
        parts = [
            *(each.data for each in self._prompt),
            *self._answers.pop(choice, [])[self._skips_whole_prompt :],
        ]
        form, header = self._prompt[0], io.BytesIO()
        num_rows = sum(map(len, parts)) // (form.num_layers * form.top_k * form.expert_bytes)
        npy.write_array_header_1_0(
            header,
            {
                "descr": "|u1" if form.expert_bytes == 1 else "<u2",
                "fortran_order": False,
                "shape": (num_rows, form.num_layers, form.top_k),
            },
        )
        return b"".join([header.getvalue(), *parts])
