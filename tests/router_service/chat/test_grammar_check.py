"""What a grammar enforces of a schema, and what it reports, against the jsonschema library."""

import json
import random
import re

import jsonschema
import pytest

from kvrelay import RequestError, Sampling, Tool
from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.grammar_processes.reasons import plain_reason
from pod_engine.sampling.grammar import GrammarCompiler
from router_service.chat import lark
from router_service.chat.formats.calls import Call
from support.chats import NO_THINKING, TOOLS, answer_to, chat, served
from support.checkpoints import EOS, VOCAB_SIZE
from support.grammars import checked
from support.schemas import CASES, random_schema, random_value

FAMILIES = ["qwen_json", "qwen_xml", "gemma"]  # one for each syntax of arguments


class Model:
    def __init__(self, folder):
        self.served = served(folder)
        self.compiler = GrammarCompiler(self.served.tokenizer, VOCAB_SIZE)

    def answer_request(self, schema, **sampling):
        return checked(self.served.prepare("Hi", Sampling(json_schema=json.dumps(schema), **sampling), 4096))

    def call_request(self, schema, strict=False):
        tools = [Tool(name="f", parameters=json.dumps(schema), strict=strict)]
        prompt = chat(tools=tools, tool_choice="auto" if strict else "required", template_kwargs=NO_THINKING)
        return checked(self.served.prepare(prompt, Sampling(), 1 << 16))

    def judge(self, request):
        """A function that says whether the grammar allows a text."""
        start = self.compiler.compile(request.params.grammar)._matcher

        def allows(text):
            matcher, token_ids = start.deep_copy(), self.served.tokenize(text)
            return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

        return allows


@pytest.fixture(scope="module")
def models(templated):
    return {name: Model(templated[name]) for name in FAMILIES}


def lost(request):
    return tuple(each.rpartition("/")[2] for each in request.reply_format.unenforced_keywords)


def call(request, arguments):
    return request.reply_format.body.calls.write([Call("f", arguments)])


@pytest.mark.parametrize("name", CASES)
def test_an_answer_is_held_to_a_librarys_schema_as_far_as_can_be(models, name):
    model, case = models["qwen_json"], CASES[name]
    request = model.answer_request(case.schema)
    allows = model.judge(request)
    assert lost(request) == case.lost
    assert [allows(json.dumps({"x": value})) for value in (case.good, case.bad)] == [True, False]
    if case.lost:
        with pytest.raises(InvalidRequestError, match=f"^json_schema .* strict.* the {case.lost[0]} at #/"):
            model.answer_request(case.schema, strict=True)
    else:
        assert model.answer_request(case.schema, strict=True).params.grammar == request.params.grammar


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", CASES)
def test_a_call_is_held_to_a_librarys_schema_as_far_as_can_be(models, family, name):
    model, case = models[family], CASES[name]
    if case.lost:
        with pytest.raises(
            InvalidRequestError, match=f"^tools: the parameters of f .* the {case.lost[0]} at"
        ):
            model.call_request(case.schema, strict=True)
    request = model.call_request(case.schema, strict=not case.lost)
    assert lost(request) == case.lost
    allows = model.judge(request)

    def spellings(value):
        """A format writes in JSON a value that its own syntax can't hold to the schema."""
        own = call(request, {"x": value})
        return [
            own,
            re.sub(r'(<\|"\|>)?%s(<\|"\|>)?', lambda _: json.dumps(value), call(request, {"x": "%s"})),
        ]

    assert not any(map(allows, spellings(case.bad)))
    text = next(filter(allows, spellings(case.good)))
    (made,) = answer_to(model.served, request, [*model.served.tokenize(text), EOS]).tool_calls
    assert json.loads(made.arguments) == {"x": case.good}


@pytest.mark.parametrize(
    ("family", "schema", "places"),
    [
        ("gemma", {"properties": {"a": {"type": "string", "format": "date"}}}, ["#/properties/a/format"]),
        ("qwen_xml", {"properties": {"a": {}}, "minProperties": 1, "x-note": 1}, ["#/minProperties"]),
        ("qwen_xml", {"additionalProperties": {"type": "null"}}, ["#/additionalProperties"]),
        ("qwen_xml", {"properties": {"a": {}}, "propertyNames": {"type": "string"}}, []),
        *(
            (
                family,
                {"properties": {"a/b": {"oneOf": [{"const": "a"}, {"type": "string"}]}}},
                ["#/properties/a~1b/oneOf"],
            )
            for family in FAMILIES
        ),
    ],
)
def test_what_a_calls_own_syntax_passes_over_is_reported(models, family, schema, places):
    reported = models[family].call_request(schema).reply_format.unenforced_keywords
    assert reported == tuple(f"tools.f{place}" for place in places)


@pytest.mark.parametrize("seed", range(2))
def test_a_random_schema_is_only_loosened_and_only_by_what_is_reported(models, seed):
    model, rng, counts = models["qwen_json"], random.Random(seed), {"exact": 0, "looser": 0}
    values = [random_value(rng) for _ in range(60)]
    for schema in (random_schema(rng) for _ in range(100)):
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        try:
            request = model.answer_request(schema)
            allows = model.judge(request)
        except InvalidRequestError as error:
            assert not any(map(is_valid, values)), (schema, error)  # noqa: PT017 (most raise nothing)
            continue
        fitted = request.reply_format.body.structure.schema
        is_still_valid = jsonschema.Draft202012Validator(fitted).is_valid
        for value in values:
            was, now = is_valid(value), is_still_valid(value)
            assert now >= was if lost(request) else now == was, (schema, fitted, value)
            assert now or not allows(json.dumps(value)), (schema, fitted, value)
        counts["looser" if lost(request) else "exact"] += fitted != schema
    assert min(counts.values()) > 3


def test_schemas_that_compile_only_apart_lose_only_what_joins_them(models):
    node = {"properties": {"next": {"$ref": "#/$defs/Node", "required": ["n"]}, "n": {"$ref": "#/$defs/N"}}}
    request = models["qwen_json"].answer_request(
        {"$ref": "#/$defs/Node", "$defs": {"Node": node, "N": {"const": 1}}}
    )
    assert request.reply_format.unenforced_keywords == ("json_schema#/$defs/Node/properties/next/$ref",)
    allows = models["qwen_json"].judge(request)
    assert [allows(text) for text in ('{"next": {"n": 1}, "n": 1}', '{"n": 2}', '{"next": {}}')] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "str"}, "Invalid type: str"),
        ({"type": "string", "minLength": "3"}, "minLength"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"not": {}}, "Unsatisfiable"),
    ],
)
def test_a_schema_that_is_wrong_is_not_mended(models, schema, reason):
    with pytest.raises(InvalidRequestError, match=f"^json_schema can't be enforced: .*{reason}"):
        models["qwen_json"].answer_request(schema | {"uniqueItems": True})


def test_no_error_advises_an_option_of_the_library(models):
    overlapping = lark.json_value("", {"oneOf": [{"type": "number"}, {"minimum": 1}]})
    assert lark.fault(f"start: {overlapping}") == "the choices of a oneOf may overlap"
    for error in (
        "lexer precomputation failed; either increase limits.initial_lexer_fuel or disable limits.x",
        "Parser Error: Too many items (limit 50000; mask); try avoiding single-byte/short lexemes",
        "Current row has 9 items; max is 8; consider making your grammar left-recursive",
    ):
        assert plain_reason(error) == "it is too large or too complex"


def test_only_allowed_tools_can_be_called_though_all_are_shown(models):
    model = models["qwen_json"]

    def prepare(**options):
        return model.served.prepare(
            chat(tools=TOOLS, template_kwargs=NO_THINKING, **options), Sampling(), 9999
        )

    for choice in ("auto", "required"):
        request = prepare(allowed_tools=["weather_now"], tool_choice=choice)
        assert request.token_ids == prepare().token_ids
        calls = [Call("weather_now", {}), Call("note", {"text": "a"})]
        texts = [request.reply_format.body.calls.write([each]) for each in calls]
        assert list(map(model.judge(request), texts)) == [True, False]
    with pytest.raises(InvalidRequestError, match=r"^allowed_tools has 'other'"):
        prepare(allowed_tools=["other"])
    with pytest.raises(
        InvalidRequestError, match=r"^tool_name asks for 'note', which is not among allowed_tools"
    ):
        prepare(allowed_tools=["weather"], tool_name="note")


async def test_the_trace_has_the_keywords_each_time_and_strict_is_not_taken_for_loose(cluster):
    router = await cluster.router(await cluster.pod("decode"))
    schema = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2, "uniqueItems": True}
    for _ in range(2):
        answer = await router.client.generate("a", Sampling(json_schema=json.dumps(schema)))
        assert answer.trace.unenforced_keywords == ("json_schema#/uniqueItems",)
        jsonschema.validate(json.loads(answer.text), schema | {"uniqueItems": False})
    with pytest.raises(RequestError, match="uniqueItems"):
        await router.client.generate("a", Sampling(json_schema=json.dumps(schema), strict=True))
