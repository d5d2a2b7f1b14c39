"""Grammars and parsers must agree: what a grammar lets through parses, whatever the token boundaries."""

import itertools
import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay import Sampling, Tool
from kvrelay_core.completion import join_calls
from kvrelay_core.errors import InvalidRequestError
from pod_engine.sampling.grammar import GrammarCompiler
from router_service.chat.reply import Reply
from support.chats import FORMATS, NO_THINKING, SCHEMAS, TOOLS, chat, served
from support.checkpoints import EOS, VOCAB_SIZE

STRICT_TOOLS = [replace(tool, strict=True) for tool in TOOLS]
MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "\n</parameter>\n",
    '{"name": "note", "parameters": ',
    '"',
    "}",
    "\n",
]
TEXTS = st.lists(
    st.one_of(st.text('aé日🙂"\\ \n{}<>', max_size=4), st.sampled_from(["<thin", "</", "<tool_", "12"]))
).map("".join)


class Family:
    def __init__(self, folder):
        self.model = served(folder)
        self.compiler = GrammarCompiler(self.model.tokenizer, VOCAB_SIZE)

    def prepare(self, prompt, **sampling):
        request = self.model.prepare(prompt, Sampling(**sampling), 1 << 20)
        request.reply_format.check()
        return request

    def allows(self, request, text):
        """Whether the grammar takes the text and lets it end there."""
        matcher = self.compiler.compile(request.rules.grammar)._matcher
        token_ids = self.model.tokenizer.encode(text, add_special_tokens=False)
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    def walk(self, request, seed):
        """The text of a model that picks any allowed token, but likes markers. None if it never ends."""
        matcher, rng, tokenizer = (
            self.compiler.compile(request.rules.grammar),
            random.Random(seed),
            self.model.tokenizer,
        )
        data, wish = b"", []
        for _ in range(600):
            allowed = matcher.allowed([], [EOS], may_stop=True)
            assert allowed.any(), (matcher.error, data)
            if allowed[EOS] and (allowed.sum() == 1 or rng.random() < 0.1):
                return data.decode()
            allowed[EOS] = False
            if not wish and rng.random() < 0.5:
                wish = tokenizer.encode(rng.choice(MARKERS), add_special_tokens=False)
            wish = wish if wish and allowed[wish[0]] else [rng.choice(np.flatnonzero(allowed))]
            data += tokenizer.token_bytes(token_id := int(wish.pop(0)))
            matcher.advance(token_id)
        return None


@pytest.fixture(scope="module")
def families(templated):
    return {name: Family(folder) for name, folder in templated.items()}


def parse(request, pieces):
    reply, parts = Reply(request.reply_format.parse), []
    for index, piece in enumerate(pieces):
        parts.append(reply.push(piece, last=index == len(pieces) - 1))
        assert len(reply.unread) < 64  # so a push costs the same however long the reply is
    texts, thoughts, calls = zip(*parts, strict=True)
    calls = [(call.name, call.arguments) for call in join_calls(itertools.chain(*calls))]
    return "".join(texts), "".join(thoughts), calls


def parse_both_ways(request, text):
    whole = parse(request, [text])
    assert parse(request, [*text, ""]) == whole
    return whole


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, 1, 99),
        ({"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}, 1, 1),
        ({"tools": TOOLS, "tool_name": "weather"}, 1, 1),
        ({"tools": STRICT_TOOLS}, 0, 99),
        ({"tools": TOOLS}, 0, 99),
        ({"tools": TOOLS, "tool_choice": "none"}, 0, 0),
    ],
)
def test_any_reply_that_the_grammar_allows_parses_into_valid_calls(families, family, options, least, most):
    request, counts = families[family].prepare(chat(**options)), []
    for text in filter(None, (families[family].walk(request, seed) for seed in range(80))):
        answer, _, calls = parse_both_ways(request, text)
        counts.append(len(calls))
        assert not (least and answer)
        assert family == "llama" or "<tool_call>" not in answer
        for name, arguments in calls:
            assert name == options.get("tool_name", name)
            is_enforced = least or options["tools"] is STRICT_TOOLS
            jsonschema.validate(json.loads(arguments), SCHEMAS[name] if is_enforced else {"type": "object"})
    assert len(counts) > 10
    assert min(counts) == least
    assert min(most, 1 if family == "llama" else 2) <= max(counts) <= most


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize(
    ("sampling", "matches"),
    [
        ({"regex": r"\n?[ab/é]{1,3}\d"}, lambda text: re.fullmatch(r"\n?[ab/é]{1,3}[0-9]", text)),
        (
            {"choice": ["", "<", "a", "ab", "🙂 <|end|>"]},
            lambda text: text in ["", "<", "a", "ab", "🙂 <|end|>"],
        ),
        ({"json_object": True}, lambda text: isinstance(json.loads(text), dict)),
        (
            {"json_schema": json.dumps(SCHEMAS["weather"])},
            lambda text: jsonschema.validate(json.loads(text), SCHEMAS["weather"]) is None,
        ),
    ],
)
def test_a_structure_binds_the_answer_and_leaves_the_thought_free(families, family, sampling, matches):
    request = families[family].prepare(chat(), **sampling)
    replies = [
        parse_both_ways(request, text) for seed in range(30) if (text := families[family].walk(request, seed))
    ]
    assert len(replies) > 10
    assert all(matches(answer) for answer, _, _ in replies)
    assert any(thought for _, thought, _ in replies) == (family != "llama")


@pytest.mark.parametrize("family", FORMATS)
def test_with_tools_and_a_schema_the_reply_is_either(families, family):
    request = families[family].prepare(
        chat(tools=TOOLS, template_kwargs=NO_THINKING), regex="yes <tool_call>"
    )
    replies = [
        parse_both_ways(request, text) for seed in range(30) if (text := families[family].walk(request, seed))
    ]
    assert {(answer, bool(calls)) for answer, _, calls in replies} == {("yes <tool_call>", False), ("", True)}


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS], ids=["loose", "strict"])
@settings(max_examples=40)
@given(TEXTS, TEXTS, TEXTS, st.data())
def test_what_a_model_was_trained_to_write_is_allowed_and_read_back(
    families, family, tools, thought, lead, note, data
):
    request = families[family].prepare(chat(tools=tools))
    calls = [("note", {"text": note, "tag": None}), ("weather_now", {}), ("note", {"text": "7", "tag": "7"})]
    calls.append(("weather", {"city": "12", "unit": "12", "days": [1, 2], "hourly": True}))
    text = "\n".join(request.reply_format.calls.write(*call) for call in calls)
    if family == "llama":
        thought, lead, calls = "", "", calls[:1]
        text = request.reply_format.calls.write(*calls[0])
    else:
        text = (
            "<think>\n" * (family == "qwen_json")
            + f"{thought}\n</think>\n\n{lead}"
            + "\n\n" * bool(lead)
            + text
        )
    assert families[family].allows(request, text)

    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    answer, reasoning, parsed = parse(request, [text[start:end] for start, end in itertools.pairwise(cuts)])
    assert (answer, [(name, json.loads(arguments)) for name, arguments in parsed]) == (lead, calls)
    assert reasoning.strip("\n") == thought.strip("\n")
    parse_both_ways(request, text[: data.draw(st.integers(0, len(text)))])  # as if max_tokens had cut it off


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen_json", '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>'),
        ("qwen_json", 'Well.\n<tool_call>\n{"name": "note", "arguments": [1]}\n</tool_call>'),
        ("qwen_xml", "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
        ("llama", '{"name": "note", "parameters": oops}'),
    ],
)
def test_once_a_call_is_open_it_must_be_well_formed(families, family, text):
    request = families[family].prepare(chat(tools=TOOLS, template_kwargs=NO_THINKING))
    assert not families[family].allows(request, text)
    assert families[family].allows(request, '{"name": "Ada"} is no call')


@pytest.mark.parametrize(
    ("family", "head", "tail"),
    [
        ("qwen_json", '<tool_call>\n{"name": "note", "arguments": {"text": "', '"}}\n</tool_call>'),
        (
            "qwen_xml",
            "<tool_call>\n<function=note>\n<parameter=text>\n",
            "\n</parameter>\n</function>\n</tool_call>",
        ),
        ("llama", '{"type": "function", "name": "note", "parameters": {"text": "', '"}}'),
    ],
)
def test_arguments_stream_before_their_call_ends(families, family, head, tail):
    reply = Reply(families[family].prepare(chat(tools=TOOLS, template_kwargs=NO_THINKING)).reply_format.parse)
    pieces = [reply.push(piece, last=piece is tail)[2] for piece in (head, "word", tail)]
    assert [(call.name, call.arguments) for (call,) in pieces] == [
        ("note", '{"text": "'),
        ("", "word"),
        ("", '"}'),
    ]


def test_bare_values_take_the_types_of_their_schema(families):
    request = families["qwen_xml"].prepare(chat(tools=TOOLS, template_kwargs=NO_THINKING))
    values = {"city": "007", "hourly": "True", "days": "oops", "unlisted": "1e3"}
    text = request.reply_format.calls.write("weather", values)
    ((_, arguments),) = parse_both_ways(request, text)[2]
    assert json.loads(arguments) == {"city": "007", "hourly": True, "days": "oops", "unlisted": 1000}


def tool(schema, **options):
    return [Tool(name="f", parameters=json.dumps(schema), **options)]


UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("options", "sampling", "message"),
    [
        ({}, {"regex": "(?=a)b"}, "^regex can't be enforced: look-around"),
        ({}, {"json_schema": json.dumps(UNIQUE)}, "^json_schema can't be enforced: .*uniqueItems"),
        ({}, {"json_schema": '{"$ref": "other.json"}'}, "^json_schema can't be enforced: .*other.json"),
        ({}, {"json_schema": "{"}, "^json_schema is not valid JSON"),
        ({}, {"json_schema": "[]"}, "^json_schema must be a JSON object"),
        ({}, {"regex": "a", "choice": ["a"]}, "^regex and choice are both set"),
        ({}, {"choice": ["a" * 300_000]}, "^choice takes .* the limit is 262144"),
        ({}, {"regex": "a?" * 5000}, "^regex has 10000 characters; the limit is 8192"),
        (
            {},
            {"json_schema": json.dumps({"items": {"pattern": "a?" * 5000}})},
            "pattern has 10000 characters",
        ),
        ({}, {"regex": "a\\"}, "^regex ends in a lone backslash"),
        ({}, {"regex": "a", "ignore_eos": True}, "^regex needs a token to end on, but ignore_eos"),
        ({"tools": tool(UNIQUE, strict=True)}, {}, "^tools: the parameters of f .*uniqueItems"),
        ({"tools": tool({"type": "string"})}, {}, r"^tools\[0\].parameters must describe an object"),
        ({"tools": [Tool(name='a"b')]}, {}, r"^tools\[0\] needs a name"),
        ({"tools": TOOLS * 2}, {}, r"^tools\[3\] is the second tool named weather"),
        ({"tools": TOOLS, "tool_name": "other"}, {}, "^tool_name asks for 'other'"),
        ({"tools": TOOLS, "tool_name": "note", "tool_choice": "none"}, {}, "^tool_name forces a call"),
        ({"tool_choice": "required"}, {}, "^tool_choice is required, but there are no tools"),
        ({"tool_choice": "any"}, {}, "^tool_choice must be"),
        ({"template_kwargs": '{"messages": []}'}, {}, "^template_kwargs can't set messages"),
    ],
)
@pytest.mark.parametrize("family", ["qwen_json", "qwen_xml"])
def test_what_cannot_be_enforced_is_refused_by_name(families, family, options, sampling, message):
    with pytest.raises(InvalidRequestError, match=message):
        families[family].prepare(chat(**options), **sampling)


@pytest.mark.parametrize("family", FORMATS)
def test_a_tool_that_is_not_strict_may_use_any_keyword(families, family):
    request = families[family].prepare(chat(tools=tool(UNIQUE), tool_name="f", template_kwargs=NO_THINKING))
    assert families[family].allows(request, request.reply_format.calls.write("f", {"a": [1, 1]}))
    assert not families[family].allows(request, request.reply_format.calls.write("f", {"a": 1}))


ZIP = {"type": "object", "properties": {"zip": {"type": "string"}}, "required": ["zip"]}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$ref": "#/$defs/A", "$defs": {"A": ZIP}}, {"zip": "12345"}, {}),
        (
            {"properties": {"a": {"allOf": [{"$ref": "#/$defs/S"}]}}, "$defs": {"S": {"type": "string"}}},
            {"a": "1"},
            {"b": 1},
        ),
        ({"properties": {"a": {"oneOf": [{"type": "string"}, {"type": "null"}]}}}, {"a": "1"}, {"b": 1}),
        (
            {"type": "object", "properties": {"a": {"type": "array", "items": {"$ref": "#"}}}},
            {"a": [{"a": []}]},
            {"a": [[]]},
        ),
        ({"properties": {"a": {"type": "string", "minLength": 2}}}, {"a": "a\nb"}, {"a": "a"}),
        ({"properties": {"a": INT64, "never": False}}, {"a": -5}, {"never": 1}),
        ({"properties": {"a": {"type": "boolean"}}, "required": ["b"]}, {"a": True, "b": 2}, {"a": True}),
    ],
)
def test_schemas_as_libraries_write_them_are_enforced(families, family, schema, good, bad):
    request = families[family].prepare(chat(tools=tool(schema, strict=True), template_kwargs=NO_THINKING))
    text = request.reply_format.calls.write("f", good)
    assert families[family].allows(request, text)
    assert json.loads(parse_both_ways(request, text)[2][0][1]) == good
    assert not families[family].allows(request, request.reply_format.calls.write("f", bad))


@pytest.mark.parametrize("family", FORMATS)
def test_a_regex_that_matches_anything_still_cannot_open_a_thought_or_a_call_and_leave_it(families, family):
    request = families[family].prepare(chat(tools=TOOLS), regex=r"[\s\S]{5,}")
    thought = {"qwen_xml": "</think>\n\n"}.get(family, "")
    assert families[family].allows(request, f"{thought}Hello")
    assert not families[family].allows(
        request, thought + request.reply_format.calls.openers(request.reply_format.tools.shown)[0] + "oops"
    )
    assert families[family].allows(request, "<think>abcdef") == (family == "llama")


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_most_tools_and_hundreds_of_optional_properties_compile(families, family, choice):
    wide = {"properties": {f"p{index}": {"type": "integer"} for index in range(600)}}
    tools = [*tool(wide), *(Tool(name=f"look_up_{index}") for index in range(255))]
    request = families[family].prepare(chat(tools=tools, tool_choice=choice, template_kwargs=NO_THINKING))
    assert families[family].allows(request, request.reply_format.calls.write("f", {"p599": 1}))
