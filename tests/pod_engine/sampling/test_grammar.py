"""Grammars in the real engine, on a model whose random weights would never follow one by themselves."""

import json
import random
import re

import jsonschema
import pytest
import tokenizers

from kvrelay import Sampling
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import InvalidRequestError
from kvrelay_core.request import Failure, Token
from kvrelay_core.tokenizer import Tokenizer
from pod_engine.sampling.grammar import GrammarCompiler
from support.chats import SCHEMAS, served
from support.checkpoints import EOS, VOCAB_SIZE, copy_with, random_prompt
from support.engine import Driver, scripted_drafting
from support.grammars import InlineProcess

SCHEMA = SCHEMAS["weather"] | {"additionalProperties": False}
PROMPT = random_prompt(30)


@pytest.fixture(scope="module")
def compile_for(tiny):
    model = served(tiny)
    compiler = GrammarCompiler(model.tokenizer, VOCAB_SIZE)
    return lambda **structure: compiler.compile(
        model.prepare(PROMPT, Sampling(**structure), 4096).params.grammar
    )


def text_of(folder, tokens):
    return b"".join(served(folder).tokenizer.token_bytes(token.token_id) for token in tokens).decode()


def run(driver, matcher, **params):
    params = {"max_tokens": 120, "stop_token_ids": (EOS,), "temperature": 1, "logprobs": 1} | params
    return driver.of_type(driver.run(PROMPT, matcher=matcher, **params), Token)


@pytest.mark.parametrize("model", ["tiny", "hybrid"])
def test_drafts_right_or_wrong_change_no_token_of_a_structured_answer(request, compile_for, model):
    folder, matcher = request.getfixturevalue(model), compile_for(json_schema=json.dumps(SCHEMA))
    plain, drafting, num_rejected = Driver.real(folder, draft_tokens=0), Driver.real(folder), 0
    for seed in range(6):
        expected = run(plain, matcher, seed=seed)
        jsonschema.validate(json.loads(text_of(folder, expected)), SCHEMA)
        script = [token.token_id for token in expected]
        drafting.scheduler.drafting = scripted_drafting(lambda prompt, script=script: script, period=4)
        drafted = run(drafting, matcher, seed=seed)
        assert drafted == expected
        assert any(token.accepted for token in drafted)
        num_rejected += sum(token.drafted - token.accepted for token in drafted)
    assert num_rejected


def test_text_that_the_grammar_dictates_is_drafted_and_never_rejected(tiny, compile_for):
    tokens = run(Driver.real(tiny), compile_for(choice=["Quartz jugs vex my black sphinx"]))
    assert text_of(tiny, tokens) == "Quartz jugs vex my black sphinx"
    assert sum(token.drafted for token in tokens) == sum(token.accepted for token in tokens) > len(tokens) / 2


def test_each_choice_follows_the_grammar_on_its_own_and_through_pauses(tiny, compile_for):
    matcher, tight = compile_for(regex="[a-f]{60}[0-9]"), Driver.real(tiny, kv_cache_tokens=160)
    answers = [run(driver, matcher, n=4) for driver in (Driver.real(tiny), tight)]
    assert tight.scheduler.load().pauses
    roomy, paused = (
        [[token for token in tokens if token.choice == i] for i in range(4)] for tokens in answers
    )
    assert roomy == paused
    texts = {text_of(tiny, tokens) for tokens in roomy}
    assert len(texts) == 4
    assert all(re.fullmatch("[a-f]{60}[0-9]", text) for text in texts)


@pytest.mark.parametrize(("regex", "length"), [("[0-9]+", 9), ("[0-9]{1,3}", 3)])
def test_min_tokens_holds_for_as_long_as_the_grammar_can_go_on(tiny, compile_for, regex, length):
    tokens = run(Driver.real(tiny), compile_for(regex=regex), min_tokens=9, logit_bias={EOS: 100})
    assert (len(text_of(tiny, tokens)), tokens[-1].finish_reason) == (length, "stop")


def test_min_tokens_also_holds_off_a_stop_id_that_is_text(tiny, compile_for):
    letter = served(tiny).tokenizer.token_id("q")
    params = {"stop_token_ids": (EOS, letter), "logit_bias": {letter: 100}, "min_tokens": 5}
    assert [
        token.token_id == letter for token in run(Driver.real(tiny), compile_for(regex="[qz]{9}"), **params)
    ] == [False] * 5 + [True]


def test_a_grammar_that_nothing_matches_is_refused(compile_for):
    with pytest.raises(InvalidRequestError, match="no text can match"):
        compile_for(json_schema='{"$ref": "#"}')


def test_a_dead_end_fails_only_its_own_request(tiny, compile_for):
    driver = Driver.real(tiny)
    endless = {
        "type": "array",
        "minItems": 1,
        "items": {"$ref": "#/$defs/a"},
        "$defs": {"a": {"$ref": "#/$defs/a"}},
    }
    driver.submit("bad", PROMPT, matcher=compile_for(json_schema=json.dumps(endless)), stop_token_ids=(EOS,))
    driver.submit("good", PROMPT)
    driver.finish()
    (failure,) = driver.of_type("bad", Failure)
    assert failure.invalid
    assert "no text can match" in failure.message
    assert len(driver.of_type("good", Token)) == 8


@pytest.mark.parametrize("model", ["tiny", "hybrid"])
def test_late_answers_change_no_token(request, compile_for, model):
    matcher = compile_for(regex="([a-f]{2} and then [0-9],){3}")
    driver = Driver.real(request.getfixturevalue(model), kv_cache_tokens=160)

    def choices():
        return sorted(run(driver, matcher, n=3, min_tokens=3), key=lambda token: token.choice)

    expected = choices()
    for seed in range(3):
        driver.is_late = lambda rng=random.Random(seed): rng.random() < 0.5  # noqa: B008
        assert (tokens := choices()) == expected
        assert any(token.accepted for token in tokens)


def test_a_late_row_sits_out_until_it_is_woken_while_others_go_on(tiny, compile_for):
    driver, rows = Driver.real(tiny, draft_tokens=0), []
    run_plan, driver.is_late = driver.runner.run, lambda: True
    driver.runner.run = lambda plan: rows.extend(s.sequence.job.id for s in plan.spans) or run_plan(plan)
    driver.submit("slow", PROMPT, matcher=compile_for(regex="[a-f]{20}"), stop_token_ids=(EOS,))
    driver.submit("plain", PROMPT[::-1])
    while driver.step():
        pass
    assert (len(driver.tokens("plain")), driver.tokens("slow"), rows.count("slow")) == (8, [], 1)
    driver.finish()
    assert len(driver.tokens("slow")) == 8


@pytest.mark.parametrize(("cost_s", "is_waited_for"), [(0.001, True), (0.1, False)])
def test_no_step_waits_for_a_grammar_that_was_slow_last_time(
    tiny, compile_for, monkeypatch, cost_s, is_waited_for
):
    deadlines = []
    monkeypatch.setattr(InlineProcess, "cost_s", cost_s)
    monkeypatch.setattr(InlineProcess, "wait", lambda _, count, deadline: deadlines.append(deadline) or True)
    run(Driver.real(tiny, draft_tokens=0), compile_for(regex="[a-f]{20}"), max_tokens=3)
    assert list(map(bool, deadlines)) == [True, is_waited_for, is_waited_for]


def test_dictated_text_gets_no_leading_space_from_a_sentencepiece_tokenizer(tiny, tmp_path):
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁ab"]
    model = tokenizers.models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, [("a", "b"), ("▁", "ab")], byte_fallback=True
    )
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
    )
    inner.save(str(copy_with(tiny, tmp_path) / "tokenizer.json"))
    matcher = GrammarCompiler(Tokenizer(open_checkpoint(str(tmp_path), weights=False)), VOCAB_SIZE).compile(
        'start: "ab abé"'
    )
    assert [pieces[i] for i in matcher.improve_drafts([])] == ["ab", "▁ab", "<0xC3>", "<0xA9>"]
