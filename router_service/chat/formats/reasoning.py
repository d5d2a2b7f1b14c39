"""How a model sets its reasoning apart from the rest of its reply."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Protocol

from router_service.chat import lark
from router_service.chat.body import Body
from router_service.chat.reply import Reply
from router_service.chat.scanner import Step

# What a model may put before an answer's tag. It is short, so that a parser holds back little text.
_PADDINGS = tuple("".join(each) for length in range(4) for each in itertools.product(" \n", repeat=length))


class ReasoningFormat(Protocol):
    @property
    def markers(self) -> tuple[str, ...]:
        """The parts of its text that a tokenizer may have as special tokens."""

    def spaced_like(self, sample: str, thought: str, answer: str) -> "ReasoningFormat":
        """The format with a template's own spacing. `sample` is its rendering of the other two."""

    def after(self, prompt: str) -> "ReasoningFormat":
        """The format of the reply to a prompt, which may itself open or close the thought."""

    def rules(self, body: Body) -> list[str]:
        """The grammar of a whole reply, from `start`."""

    def parse(self, reply: Reply, body: Body) -> Step[None]:
        """Read a whole reply. With no tools and no structure, no grammar has held it to the format."""


@dataclass(frozen=True, kw_only=True)
class TaggedThought:
    """At most one thought, at the start of the reply, between two markers."""

    openers: tuple[str, ...] = ()  # with none, the reply starts inside the thought
    closer: str = ""  # without one, there is no thought
    gap: str = ""  # the line breaks after the closer
    answer_tags: tuple[str, ...] = ()  # around the answer. Free text may have them with no thought
    markers: tuple[str, ...] = ()
    reopens: bool = False  # whether the model may write a thought although the prompt has closed one
    stray: "TaggedThought | None" = None  # such a thought, which is parsed, but which no grammar allows

    def spaced_like(self, sample: str, thought: str, answer: str) -> "TaggedThought":
        match = self.closer and re.search(f"{re.escape(self.closer)}(\n*){re.escape(answer)}", sample)
        # SmolLM3's template has one line break after an empty thought, but the model needs two after a real
        # one: with one, it answers a tool's result by calling the tool again.
        if not match or (match[1] and thought not in sample):
            return self
        return replace(self, gap=match[1])

    def after(self, prompt: str) -> "TaggedThought":
        ending = prompt[-64:].rstrip()
        if ending.endswith(self.openers):
            return replace(self, openers=())
        if self.closer and ending.endswith(self.closer):
            gap = self.gap if prompt.endswith(self.closer) else ""
            return TaggedThought(gap=gap, stray=self if self.reopens else None)
        return self

    def rules(self, body: Body) -> list[str]:
        markers = body.markers
        after_thought = f"{markers.literal(self.gap + (self.answer_tags or [''])[0])} body"
        if not self.closer:
            return [f"start: {after_thought}", *body.rules(())]
        start = f"thought {after_thought}"
        if self.openers:
            start = f"{markers.one_of(self.openers)} {start} | body"
        thought = markers.until("thought", lark.ANY_TEXT, self.closer)
        return [f"start: {start}", *thought, *body.rules(self.openers)]

    def parse(self, reply: Reply, body: Body) -> Step[None]:
        if self.openers and not (yield from reply.accept(*self.openers)):
            is_tagged = body.has_free_text and (yield from self._open_answer(reply))
            yield from body.parse(reply, dropped=self.answer_tags[1:] if is_tagged else ())
            return
        if self.closer:
            yield from reply.accept("\n")
            yield from reply.pass_on(reply.add_reasoning, self.closer, "\n" + self.closer)
        # A structure may itself start with a line break, so only free text is trimmed further.
        for line_break in "\n\n" if self.closer and body.has_free_text else self.gap:
            yield from reply.accept(line_break)
        if self.stray:
            yield from self.stray.parse(reply, body)
        else:
            yield from self._open_answer(reply)
            yield from body.parse(reply, dropped=self.answer_tags[1:])

    def _open_answer(self, reply: Reply) -> Step[bool]:
        """Read the answer's opening tag if it comes next, and say whether it did."""
        tags = [padding + tag for tag in self.answer_tags[:1] for padding in _PADDINGS]
        return bool(tags and (yield from reply.accept(*tags)))


NO_REASONING = TaggedThought()
