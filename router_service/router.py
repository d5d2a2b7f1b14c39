"""One request's way through the router: check it, place it, revise its chunk policy, stream its answer."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, replace

from kvrelay_core.api import Delta, ModelInfo, Sampling
from kvrelay_core.errors import UnavailableError
from kvrelay_core.request import ChunkPolicy, Command, Start
from kvrelay_core.settings import Role, RouterSettings
from router_service.answer import Answer
from router_service.chunk_policy import choose_chunk_policy
from router_service.links import DecodeStream, Inbox, PodLink
from router_service.placement import Placement, place
from router_service.registry import Assignment, PodView, Registry
from router_service.served_model import Chat, ServedModel

_FIRST_CONTACT_S = 2.0


@dataclass
class _Prompt:
    """A request whose prompt is still being computed, so that its chunk policy still matters."""

    placement: Placement
    stream: DecodeStream
    policy: ChunkPolicy


class Router:
    def __init__(self, model: ServedModel, settings: RouterSettings) -> None:
        self.registry = Registry(model.config_hash)
        self.links: dict[PodView, PodLink] = {}
        self.changed = asyncio.Event()  # `ready` may have
        self._model = model
        self._settings = settings
        self._prompts: dict[str, _Prompt] = {}
        self._started = False

    @property
    def ready(self) -> bool:
        return self._started and bool(self.registry.ready("decode"))

    async def connect(self, pods: Sequence[tuple[Role, str]], tasks: asyncio.TaskGroup) -> None:
        """Try each pod once, so that the first request finds all that are up. `tasks` then follow them."""
        for role, address in pods:
            pod = self.registry.add(role, address)
            self.links[pod] = PodLink(self.registry, pod, self._on_change)
            tasks.create_task(self.links[pod].follow())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CONTACT_S):
                for link in self.links.values():
                    await link.tried.wait()
        self._started = True
        self.changed.set()

    def model_info(self) -> ModelInfo:
        limits = [pod.max_tokens for pod in self.registry.ready("decode")]
        return replace(self._model.info, context_length=min([self._model.info.context_length, *limits]))

    async def tokenize(self, prompt: str | Chat) -> list[int]:
        return await asyncio.to_thread(self._model.tokenize, prompt)  # a long text would hold up every stream

    async def generate(
        self, prompt: str | Chat | Sequence[int], sampling: Sampling
    ) -> AsyncGenerator[Delta, None]:
        """Closing the generator cancels the request on its pods."""
        token_ids = await self.tokenize(prompt) if isinstance(prompt, str | Chat) else prompt
        rules = self._model.rules(token_ids, sampling, self.model_info().context_length)
        placement = self._place(token_ids, reads_cache=rules.prompt_logprobs is None)
        request_id, decode, prefill = self.registry.mint_request_id(), placement.decode, placement.prefill
        policy = self._policy(decode, request_id)
        start = Start(tuple(token_ids), rules, policy, prefill.address if prefill else None)
        answer = Answer(start, sampling.stop, decode.address, self._model.tokenizer.token_bytes)

        stream = self.links[decode].decode_stream()
        with self._run(request_id, start, _Prompt(placement, stream, policy)) as inbox:
            while not answer.finished:
                output = await inbox.get()
                if isinstance(output, UnavailableError):
                    raise output
                if output.prompt:
                    self._end_prompt(request_id)
                    decode.assignments[request_id].streaming = True
                if delta := answer.add(output):
                    if output.token and delta.finish_reason and not output.token.finish_reason:
                        stream.send(Command(request_id, stop_choice=delta.index))
                    yield delta

    def _place(self, token_ids: Sequence[int], *, reads_cache: bool) -> Placement:
        if not self.ready:
            problems = [f"{pod.address}: {pod.problem}" for pod in self.registry.pods if pod.role == "decode"]
            raise UnavailableError(f"no decode pod is ready; {'; '.join(problems) or 'they are starting'}")
        return place(
            token_ids,
            self.registry.ready("decode"),
            self.registry.ready("prefill"),
            reads_cache=reads_cache,
            local_prefill_tokens=self._settings.local_prefill_tokens,
        )

    @contextlib.contextmanager
    def _run(self, request_id: str, start: Start, prompt: _Prompt) -> Iterator[Inbox]:
        """All that the router holds for a request is taken and given back here."""
        placement, inbox = prompt.placement, prompt.stream.start(request_id, start)
        self._prompts[request_id] = prompt
        placement.decode.assignments[request_id] = Assignment(
            0 if placement.prefill else placement.num_prefill
        )
        if placement.prefill:
            placement.prefill.assignments[request_id] = Assignment(placement.num_prefill)
        try:
            yield inbox
        finally:
            prompt.stream.release(request_id)
            self._end_prompt(request_id)
            del placement.decode.assignments[request_id]
            self._revise(placement.decode)

    def _end_prompt(self, request_id: str) -> None:
        prompt = self._prompts.pop(request_id, None)
        if prompt and prompt.placement.prefill:
            del prompt.placement.prefill.assignments[request_id]

    def _on_change(self, pod: PodView) -> None:
        self.changed.set()
        self._revise(pod)

    def _revise(self, pod: PodView) -> None:
        for request_id, prompt in self._prompts.items():
            if prompt.placement.decode is pod:
                policy = self._policy(pod, request_id)
                if policy != prompt.policy:
                    prompt.policy = policy
                    prompt.stream.send(Command(request_id, chunk_policy=policy))

    def _policy(self, pod: PodView, request_id: str) -> ChunkPolicy:
        return choose_chunk_policy(self._settings, pod.load, contended=pod.is_contended(request_id))
