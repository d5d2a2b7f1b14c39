"""Harmony, in which a reply is a series of messages, and each names its channel in a header.

`analysis` carries reasoning, `final` the answer, and `commentary` a call or a remark before one.
"""

from router_service.chat import lark
from router_service.chat.body import Body
from router_service.chat.formats.arguments import JsonArguments
from router_service.chat.formats.calls import DelimitedCalls
from router_service.chat.reply import Reply
from router_service.chat.scanner import Step

_CHANNEL, _MESSAGE, _END, _NEXT = "<|channel|>", "<|message|>", "<|end|>", "<|start|>assistant"

# The recipient may stand before or after the channel. A call ends on a stop token, so a reply has only one.
CALLS = DelimitedCalls(
    starts={
        " to=functions.": "",
        "<|channel|>commentary to=functions.": "",
        "<|channel|>analysis to=functions.": "",
    },
    name_suffixes=tuple(
        channel + content_type
        for channel in ("<|channel|>commentary", "")
        for content_type in (" json", " <|constrain|>json", "<|constrain|>json", "")
    ),
    after_name=_MESSAGE,
    arguments=JsonArguments(compact=True),
    markers=(_CHANNEL, "<|constrain|>", _MESSAGE),
)


class Channels:
    markers = ("<|start|>", _CHANNEL, _MESSAGE, _END)

    def spaced_like(self, sample: str, thought: str, answer: str) -> "Channels":
        return self

    def after(self, prompt: str) -> "Channels":
        return self

    def rules(self, body: Body) -> list[str]:
        markers = body.markers
        thought, remark, final = (
            markers.literal(_CHANNEL + channel + _MESSAGE) for channel in ("analysis", "commentary", "final")
        )
        rest = f"message {markers.literal(_NEXT)}"
        endings = [] if body.tools.required else [f"{final} answer"]
        if body.openers:
            endings.append(f"({remark} {rest})? calls" if body.has_free_text else "calls")
        if body.openers and body.has_free_text:
            endings.append(f"{remark} {rest} {final} answer")
        return [
            f"start: ({thought} {rest})? ({' | '.join(endings)})",
            *markers.until("message", lark.ANY_TEXT, _END),
            f"answer: {body.structure.expression if body.structure else 'TEXT'}",
            f"TEXT: {markers.without(lark.ANY_TEXT, [_END])}",
            *body.call_rules(),
        ]

    def parse(self, reply: Reply, body: Body) -> Step[None]:
        while not (yield from body.parse_calls(reply)):
            header: str | None = ""
            if (yield from reply.accept(_CHANNEL, " to")):
                header = yield from reply.collect(_MESSAGE)
            if header is None:
                return
            # A message to a tool that the request doesn't offer is not meant for the user either.
            is_thought = "analysis" in header or "=" in header
            ends = [_END] if is_thought or not body.structure else []
            if not (yield from reply.pass_on(reply.add_reasoning if is_thought else reply.add_text, *ends)):
                return
            if (yield from reply.collect(_NEXT)) is None:
                return
