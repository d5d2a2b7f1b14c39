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
from router_service.chat.formats.calls import Call
from router_service.chat.lark import ANY_TEXT
from support.chats import FORMATS, NO_THINKING, SCHEMAS, TOOLS, chat, served
from support.checkpoints import EOS, VOCAB_SIZE
from support.grammars import allowed_next, checked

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
    def __init__(self, name, folder):
        self.habits = FORMATS[name]
        self.model = served(folder)
        self.compiler = GrammarCompiler(self.model.tokenizer, VOCAB_SIZE)

    def prepare(self, prompt, **sampling):
        return checked(self.model.prepare(prompt, Sampling(**sampling), 1 << 20))

    def allows(self, request, text):
        """Whether the grammar takes the text and lets it end there."""
        matcher = self.compiler.compile(request.params.grammar)._matcher
        token_ids = self.model.tokenizer.encode(text, add_special_tokens=False)
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    def walk(self, request, seed):
        """The text of a model that picks any allowed token, but likes markers. None if it never ends."""
        matcher, rng = self.compiler.compile(request.params.grammar), random.Random(seed)
        body, wishes = request.reply_format.body, self._wishes(request.reply_format.body)
        data, wish = b"", []
        for _ in range(400):
            allowed = allowed_next(matcher, EOS)
            assert allowed.any(), (matcher.error, data)
            # A marker may take many tokens, so it seldom stops within one.
            chance = 0.4 if allowed.sum() <= 50 else 0.02 if wish else 0.15
            if allowed[EOS] and (allowed.sum() == 1 or rng.random() < chance):
                return data.decode(errors="surrogatepass")
            allowed[EOS] = False
            if not (wish and allowed[wish[0]]):
                possible = [each for each in wishes if allowed[each[0]]] if rng.random() < 0.6 else []
                wish = list(rng.choice(possible or [[rng.choice(np.flatnonzero(allowed))]]))
            matcher.advance(token_id := int(wish.pop(0)))
            data += self.model.tokenizer.token_bytes(token_id)
            data += body.markers.stand_in(token_id).encode(errors="surrogatepass")
        return None

    def _wishes(self, body):
        """Markers of several families, and the stretches of this one's replies that lie between values."""
        texts = [*MARKERS, *body.openers[:3], *"%s".join(self.habits[:3]).split("%s")]
        if body.calls:
            texts += body.calls.write([Call("note", {"%s": "%s"}, "abcdefghi")] * 2).split("%s")
        return [self.model.tokenizer.encode(text, add_special_tokens=False) for text in texts if text]


@pytest.fixture(scope="module")
def families(templated):
    return {name: Family(name, templated[name]) for name in FORMATS}


def parse(request, pieces):
    reply, parts = request.reply_format.new_reply(), []
    if not reply:
        return "".join(pieces), "", []
    for index, piece in enumerate(pieces):
        parts.append(reply.push(piece, last=index == len(pieces) - 1))
        assert len(reply.unread) < 64  # so a push costs the same however long the reply is
    texts, thoughts, calls = zip(*parts, strict=True)
    calls = [(call.name, call.arguments) for call in join_calls(itertools.chain(*calls))]
    return "".join(texts), "".join(thoughts), calls


def as_read(request, text):
    return request.reply_format.body.markers.as_read(text)


def write(request, name, arguments):
    return request.reply_format.body.calls.write([Call(name, arguments, "abcdefghi")])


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
    for text in filter(None, (families[family].walk(request, seed) for seed in range(30))):
        answer, _, calls = parse_both_ways(request, text)
        counts.append(len(calls))
        assert not (least and answer)
        body = request.reply_format.body
        if body.calls.follows_text and family != "harmony":  # whose openers count only in a header
            assert not any(opener in answer for opener in body.calls.openers(body.tools.shown))
        for name, arguments in calls:
            assert name == options.get("tool_name", name)
            is_enforced = least or options["tools"] is STRICT_TOOLS
            jsonschema.validate(json.loads(arguments), SCHEMAS[name] if is_enforced else {"type": "object"})
    assert len(counts) > 10
    assert min(counts) == least
    assert min(most, 2 if FORMATS[family].parallel else 1) <= max(counts) <= most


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
    assert any(thought for _, thought, _ in replies) == bool(FORMATS[family].thought)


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
@settings(max_examples=15)
@given(TEXTS, TEXTS, TEXTS, st.data())
def test_what_a_model_was_trained_to_write_is_allowed_and_read_back(
    families, family, tools, thought, lead, note, data
):
    request = families[family].prepare(chat(tools=tools))
    calls = [("note", {"text": note, "tag": None}), ("weather_now", {}), ("note", {"text": "7", "tag": "7"})]
    calls.append(("weather", {"city": "12", "unit": "12", "days": [1, 2], "hourly": True}))
    habits = FORMATS[family]
    thought, lead = thought * bool(habits.thought), lead * bool(habits.remark)
    calls = calls if habits.parallel else calls[:1]
    text = habits.thought.replace("%s", thought) + habits.remark.replace("%s", lead) * bool(lead)
    text += request.reply_format.body.calls.write([Call(*call, "abcdefghi") for call in calls])
    assert families[family].allows(request, text)

    text = as_read(request, text)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    answer, reasoning, parsed = parse(request, [text[start:end] for start, end in itertools.pairwise(cuts)])
    assert [(name, json.loads(arguments)) for name, arguments in parsed] == calls
    assert answer.strip("\n") == lead.strip("\n")
    assert reasoning.strip("\n") == thought.strip("\n")
    parse_both_ways(request, text[: data.draw(st.integers(0, len(text)))])  # as if max_tokens had cut it off


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen_json", '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>'),
        ("qwen_json", 'Well.\n<tool_call>\n{"name": "note", "arguments": [1]}\n</tool_call>'),
        ("qwen_xml", "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
        ("llama", '{"name": "note", "parameters": oops}'),
        ("granite", "<|tool_call|>[]"),
        ("phi", 'Well. <|tool_call|>{"name": "note"}'),
        ("mistral_args", "[TOOL_CALLS]note{}"),
        ("gemma", "<|tool_call>call:note{text:oops}<tool_call|>"),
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
        ("llama", '<|python_tag|>{"name":"note","parameters":{"text": "', '"}}'),
        ("granite", '<tool_call>[{"name": "note", "arguments": {"text": "', '"}}]'),
        ("phi", 'functools[{"name": "note", "arguments": {"text": "', '"}}]'),
        ("mistral_list", '[TOOL_CALLS][{"name": "note", "arguments": {"text": "', '"}}]'),
        ("mistral_ids", '[TOOL_CALLS]note[ARGS]{"text": "', '"}'),
        ("gemma", '<|tool_call>call:note{text:<|"|>', '<|"|>}<tool_call|>'),
        ("harmony", '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "', '"}'),
    ],
)
def test_arguments_stream_before_their_call_ends(families, family, head, tail):
    request = families[family].prepare(chat(tools=TOOLS, template_kwargs=NO_THINKING))
    reply = request.reply_format.new_reply()
    pieces = [reply.push(as_read(request, piece), last=piece is tail)[2] for piece in (head, "word", tail)]
    assert [(call.name, call.arguments) for (call,) in pieces] == [
        ("note", '{"text": "'),
        ("", "word"),
        ("", '"}'),
    ]


def test_bare_values_take_the_types_of_their_schema(families):
    request = families["qwen_xml"].prepare(chat(tools=TOOLS, template_kwargs=NO_THINKING))
    values = {"city": "007", "hourly": "True", "days": "oops", "unlisted": "1e3"}
    text = write(request, "weather", values)
    ((_, arguments),) = parse_both_ways(request, text)[2]
    assert json.loads(arguments) == {"city": "007", "hourly": True, "days": "oops", "unlisted": 1000}


@pytest.mark.parametrize(
    ("family", "text", "answer", "reasoning"),
    [
        ("granite", "<think>Hm.</think><response>Yes.</response>", "Yes.", "Hm."),
        ("granite", "<response>Yes.</response>", "Yes.", ""),
        ("granite", "\n<response>Yes.</response>", "Yes.", ""),
        ("granite", "<think>Hm.</think> <response>Yes.</response>", "Yes.", "Hm."),
        ("granite", "<think>Hm.</think>\n \n<response>Yes.</response>", "Yes.", "Hm."),
        ("granite", "<think>Hm.</think>Yes.</response>", "Yes.", "Hm."),
        ("granite", " <resp", " <resp", ""),
        ("granite", "Close it with </response>.", "Close it with </response>.", ""),
        ("granite_prose", "Here is my thought process:\nHm.\nHere is my response:\n\nYes.", "Yes.", "Hm."),
        ("smollm3", "<think>\nHm.\n</think>\nYes.", "Yes.", "Hm."),
        ("mistral_args", "[THINK]Hm.[/THINK]Ye[THINK]s[TOOL_CALLS].", "Yes.", "Hm."),
        ("gemma", "<|channel>thought\n<channel|>Yes.<channel|>", "Yes.", ""),
        ("gemma", "<|channel>", "", ""),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}", "{}", ""),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin", "", "Hm."),
        ("harmony", " to=python<|channel|>commentary<|message|>2 + 2", "", "2 + 2"),
        ("harmony", "No header.", "No header.", ""),
    ],
)
def test_no_marker_reaches_the_answer_of_a_reply_that_no_grammar_held(
    templated, family, text, answer, reasoning
):
    request = served(templated[family]).prepare(chat(), Sampling(), 4096)
    assert not request.params.grammar
    assert parse_both_ways(request, as_read(request, text)) == (answer, reasoning, [])


@pytest.mark.parametrize(
    ("family", "text", "answer", "reasoning"),
    [
        ("gemma", "<|channel>thought\n<channel|>ok", "ok", ""),
        ("gemma", "<|channel>thought\nHm.\n<channel|>ok", "ok", "Hm."),
        ("gemma", "\nthought", "\nthought", ""),
        ("qwen_json", "<think>Hm.</think>ok", "<think>Hm.</think>ok", ""),
    ],
)
def test_only_gemma_may_think_again_with_thinking_off(families, family, text, answer, reasoning):
    request = families[family].prepare(chat(template_kwargs=NO_THINKING))
    assert parse_both_ways(request, as_read(request, text)) == (answer, reasoning, [])


def test_with_thinking_off_a_structure_allows_no_thought(families):
    request = families["gemma"].prepare(chat(template_kwargs=NO_THINKING), choice=["ok"])
    assert families["gemma"].allows(request, "ok")
    assert not families["gemma"].allows(request, "<|channel>thought\n<channel|>ok")


def test_a_structure_may_itself_have_granites_answer_tags(families):
    answer = "<response>Yes.</response>"
    request = families["granite"].prepare(chat(), choice=[answer])
    for text in (answer, "<think></think><response>" + answer):
        assert families["granite"].allows(request, text)
        assert parse_both_ways(request, text) == (answer, "", [])


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"tools": STRICT_TOOLS}])
@pytest.mark.parametrize("family", ["harmony", "qwen_json", "llama"])
def test_arguments_may_be_compact_only_where_that_is_the_models_style(families, family, options):
    request = families[family].prepare(chat(**{"tools": TOOLS, "template_kwargs": NO_THINKING} | options))
    arguments = {"city": "Paris", "unit": "C", "days": [1, 2]}
    spaced, compact = json.dumps(arguments), json.dumps(arguments, separators=(",", ":"))
    text = write(request, "weather", arguments)
    assert families[family].allows(request, text)
    assert not families[family].allows(request, text.replace(spaced, spaced.replace(" ", "  ")))
    text = text.replace(spaced, compact)
    assert families[family].allows(request, text) == (family == "harmony")
    assert parse_both_ways(request, as_read(request, text))[2] == [("weather", compact)]


def test_a_structure_keeps_its_spaces_where_calls_may_be_compact(families):
    request = families["harmony"].prepare(chat(tools=TOOLS), json_object=True)
    assert families["harmony"].allows(request, FORMATS["harmony"].answer % '{"a": 1}')
    assert not families["harmony"].allows(request, FORMATS["harmony"].answer % '{"a":1}')


def test_the_json_within_gemmas_arguments_may_be_compact(families):
    schema = {"properties": {"a": {"type": "array", "prefixItems": [{"const": 1}, {"const": 2}]}}}
    request = families["gemma"].prepare(chat(tools=tool(schema, strict=True)))
    assert families["gemma"].allows(request, write(request, "f", {"a": [1, 2]}))


def test_a_special_marker_spelled_out_in_ordinary_tokens_is_only_text(families):
    request, text = (
        families["mistral_args"].prepare(chat(tools=TOOLS)),
        "[THINK] precedes [TOOL_CALLS]note[ARGS]{}",
    )
    assert parse_both_ways(request, text) == (text, "", [])


def test_a_special_marker_may_follow_one_that_is_text(families):
    family = families["mistral_args"]
    markers = family.prepare(chat()).reply_format.body.markers
    rules = [f"start: thought {markers.literal('[ARGS]')}", *markers.until("thought", ANY_TEXT, "</think>")]
    matcher = family.compiler.compile("\n".join(rules))
    for token_id in family.model.tokenize("Hm.</think>"):
        matcher.advance(token_id)
    assert np.flatnonzero(allowed_next(matcher, EOS)).tolist() == family.model.tokenize("[ARGS]")


@pytest.mark.parametrize(("ending", "rest"), [("</think>", "\n\n"), ("</think>\n\n", "")])
def test_a_reply_supplies_the_line_breaks_after_a_thought_that_the_prompt_closed(families, ending, rest):
    request = families["qwen_json"].prepare(chat(), choice=["Yes"])
    closed = replace(request.reply_format, reasoning=request.reply_format.reasoning.after(ending))
    request = replace(request, reply_format=closed, params=replace(request.params, grammar=closed.grammar()))
    assert families["qwen_json"].allows(request, rest + "Yes")
    assert parse_both_ways(request, rest + "Yes") == ("Yes", "", [])


def test_what_gemmas_own_syntax_cannot_enforce_is_written_as_json(families):
    schema = {"properties": {"a:b": {"type": "null"}, "zip": {"type": "string", "pattern": "^[0-9}]+$"}}}
    request = families["gemma"].prepare(chat(tools=tool(schema, strict=True)))
    text = '<|tool_call>call:f{"a:b":None,zip:"1}"}<tool_call|>'
    assert families["gemma"].allows(request, text)
    assert not families["gemma"].allows(request, text.replace("1", "x"))
    assert parse_both_ways(request, as_read(request, text))[2] == [("f", '{"a:b": null, "zip": "1}"}')]


def tool(schema, **options):
    return [Tool(name="f", parameters=json.dumps(schema), **options)]


UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("options", "sampling", "message"),
    [
        ({}, {"regex": "(?=a)b"}, "^regex can't be enforced: look-around"),
        (
            {},
            {"json_schema": json.dumps(UNIQUE), "strict": True},
            "^json_schema can't be enforced: .*uniqueItems",
        ),
        (
            {},
            {"json_schema": '{"$ref": "other.json"}', "strict": True},
            r"^json_schema can't be enforced: .*\$ref",
        ),
        ({}, {"json_schema": "{"}, "^json_schema is not valid JSON"),
        ({}, {"json_schema": "[]"}, "^json_schema must be a JSON object"),
        ({}, {"regex": "a", "choice": ["a"]}, "^regex and choice are both set"),
        ({}, {"choice": ["a" * 300_000]}, "^choice takes .* the limit is 262144"),
        ({}, {"regex": "a?" * 5000}, "^regex has 10000 characters; the limit is 8192"),
        (
            {},
            {"json_schema": json.dumps({"items": {"pattern": "a?" * 5000}})},
            "^json_schema: a pattern has 10000 characters",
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
@pytest.mark.parametrize("family", ["qwen_json", "qwen_xml", "gemma"])
def test_what_cannot_be_enforced_is_refused_by_name(families, family, options, sampling, message):
    with pytest.raises(InvalidRequestError, match=message):
        families[family].prepare(chat(**options), **sampling)


@pytest.mark.parametrize("family", FORMATS)
def test_a_tool_that_is_not_strict_may_use_any_keyword(families, family):
    request = families[family].prepare(chat(tools=tool(UNIQUE), tool_name="f", template_kwargs=NO_THINKING))
    assert families[family].allows(request, write(request, "f", {"a": [1, 1]}))
    assert not families[family].allows(request, write(request, "f", {"a": 1}))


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
        (
            {"properties": {"a": {"type": "array", "items": ZIP, "minItems": 1, "maxItems": 2}}},
            {"a": [{"zip": '"}]</arg_value>'}, {"zip": ""}]},
            {"a": []},
        ),
        (
            {"properties": {"a": {"type": "object", "additionalProperties": {"enum": [1.5, None]}}}},
            {"a": {"b c": 1.5, "d": None}},
            {"a": {"b": 2}},
        ),
        ({"properties": {"a": INT64, "never": False}}, {"a": -5}, {"never": 1}),
        ({"properties": {"a": {"type": "boolean"}}, "required": ["b"]}, {"a": True, "b": 2}, {"a": True}),
    ],
)
def test_schemas_as_libraries_write_them_are_enforced(families, family, schema, good, bad):
    request = families[family].prepare(chat(tools=tool(schema, strict=True), template_kwargs=NO_THINKING))
    text = write(request, "f", good)
    assert families[family].allows(request, text)
    assert json.loads(parse_both_ways(request, as_read(request, text))[2][0][1]) == good
    assert not families[family].allows(request, write(request, "f", bad))


@pytest.mark.parametrize("family", FORMATS)
def test_a_regex_that_matches_anything_still_cannot_open_a_thought_or_a_call_and_leave_it(families, family):
    request = families[family].prepare(chat(tools=TOOLS), regex=r"[\s\S]{5,}")
    habits = FORMATS[family]
    thought = habits.thought.replace("%s", "")
    assert families[family].allows(request, thought + habits.answer % "Hello")
    assert not families[family].allows(request, thought + request.reply_format.body.openers[-1] + "oops!")
    assert families[family].allows(request, habits.thought.partition("%s")[0] + "abcdef") == (not thought)


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_most_tools_and_hundreds_of_optional_properties_compile(families, family, choice):
    wide = {"properties": {f"p{index}": {"type": "integer"} for index in range(600)}}
    tools = [*tool(wide), *(Tool(name=f"look_up_{index}") for index in range(255))]
    request = families[family].prepare(chat(tools=tools, tool_choice=choice, template_kwargs=NO_THINKING))
    assert families[family].allows(request, write(request, "f", {"p599": 1}))


@pytest.mark.parametrize("family", ["deepseek_v3_2", "deepseek_v4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, ["7", 7, "null", None, "", {"a": "b"}], []),
        ({"type": ["string", "integer"], "maxLength": 2}, ["7", 7], ["abc", None]),
        ({"anyOf": [{"enum": ["a", 1]}, {"type": "array"}]}, ["a", 1, ["b"]], ["1", "[]"]),
        ({"type": "boolean"}, [True], ["true"]),
        ({"anyOf": [False, {"type": "null"}]}, [None], ["null"]),
    ],
)
def test_dsml_says_which_values_are_strings(families, family, schema, good, bad):
    tools = tool({"properties": {"a": schema}}, strict=True)
    request = families[family].prepare(chat(tools=tools, template_kwargs=NO_THINKING))
    for value in good:
        assert families[family].allows(request, text := write(request, "f", {"a": value}))
        assert parse_both_ways(request, as_read(request, text))[2] == [("f", json.dumps({"a": value}))]
    assert not any(families[family].allows(request, write(request, "f", {"a": value})) for value in bad)


@pytest.mark.parametrize("family", FORMATS)
def test_dictated_text_never_masks_a_markers_own_token(families, family):
    request = families[family].prepare(chat(tools=TOOLS, tool_choice="required", template_kwargs=NO_THINKING))
    calls = [Call("note", {"text": "a"}, "abcdefghi")] * (1 + FORMATS[family].parallel)
    matcher = families[family].compiler.compile(request.params.grammar)
    tokenizer, written = families[family].model.tokenizer, request.reply_format.body.calls
    markers = set(map(tokenizer.token_id, written.markers))
    for token_id in tokenizer.encode(written.write(calls), add_special_tokens=False):
        assert token_id not in markers or allowed_next(matcher, EOS)[token_id], tokenizer.token_name(token_id)
        matcher.advance(token_id)
