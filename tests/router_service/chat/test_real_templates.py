"""The templates and tokenizers of two published models. Their weights are not downloaded."""

import json
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from transformers import PreTrainedTokenizerFast

from kvrelay import Chat, Message, Sampling, ToolCall
from kvrelay_core.checkpoint import TEXT_FILES, open_checkpoint
from pod_engine.sampling.grammar import GrammarCompiler
from support.chats import SCHEMAS, TOOLS, answer_to, chat, served
from support.checkpoints import copy_with
from support.grammars import allowed_next
from support.histories import missing_from, untidy_chats

CALL = '{"name": "note", "arguments": {"text": "Größe 🙂"}}'
MODELS = {
    "HuggingFaceTB/SmolLM3-3B": (f"<tool_call>\n{CALL}\n</tool_call>", "<think>\nHm.\n</think>\n\n"),
    "ibm-granite/granite-3.1-1b-a400m-instruct": (f"<|tool_call|>[{CALL}]", ""),
}


@pytest.fixture(scope="module", params=MODELS)
def real(request, tiny, tmp_path_factory):
    """The router reads no more of the config than its sizes, so a tiny model's will do."""
    source = open_checkpoint(request.param, weights=False).folder
    vocab_size = json.loads((source / "config.json").read_text())["vocab_size"]
    folder = copy_with(tiny, tmp_path_factory.mktemp("real"), vocab_size=vocab_size)
    for path in source.iterdir():
        if path.name in TEXT_FILES and not path.name.startswith(("config", "model")):
            shutil.copyfile(path, folder / path.name)
    call, thought = MODELS[request.param]
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    return SimpleNamespace(model=served(folder), theirs=theirs, call=call, thought=thought)


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_a_chat_with_a_call_renders_as_in_transformers_once_the_call_is_text(real, variables):
    call = ToolCall(id="call_1", name="note", arguments='{"text": "Größe 🙂"}')
    ours = [
        Message(role="user", content="Write it down."),
        Message(role="assistant", tool_calls=[call]),
        Message(role="tool", content="Done.", tool_call_id=call.id),
    ]
    messages = [{"role": each.role, "content": each.content or real.call} for each in ours]
    if real.thought:  # SmolLM3's template prints a result as the user's words, and the model then calls again
        messages[-1]["content"] = "<tool_response>\nDone.\n</tool_response>"
    tools = [
        {
            "type": "function",
            "function": {
                "name": each.name,
                "description": each.description,
                "parameters": SCHEMAS[each.name],
            },
        }
        for each in TOOLS
    ]
    expected = real.theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True, **variables)
    prompt = Chat(messages=ours, tools=TOOLS, template_kwargs=json.dumps(variables))
    assert real.model.tokenize(prompt) == expected["input_ids"]


def test_the_models_own_tokens_for_a_call_are_allowed_and_read_back(real):
    model, token_ids = real.model, real.theirs.encode(real.thought + real.call, add_special_tokens=False)
    compiler = GrammarCompiler(model.tokenizer, model.info.vocab_size)
    for choice in ("auto", "required"):
        request = model.prepare(chat(tools=TOOLS, tool_choice=choice), Sampling(), 4096)
        matcher, (eos,) = compiler.compile(request.params.grammar), model.info.eos_token_ids
        for token_id in [*token_ids, eos]:
            assert allowed_next(matcher, eos)[token_id]
            matcher.advance(token_id)
        answer = answer_to(model, request, [*token_ids, eos])
        assert (answer.text, answer.reasoning) == ("", "Hm." * bool(real.thought))
        assert [(call.name, call.arguments) for call in answer.tool_calls] == [
            ("note", '{"text": "Größe 🙂"}')
        ]
        assert answer.finish_reason == "tool_calls"


@settings(max_examples=40)
@given(prompt=untidy_chats())
def test_every_text_of_any_chat_reaches_the_prompt(real, prompt):
    assert missing_from(real.model.dialect.render(prompt)[0], prompt) == []


@pytest.mark.parametrize("begun", ["", "I will note it.", "<think>\nHm"])
def test_a_call_is_allowed_and_read_back_after_a_continued_message(real, begun):
    messages = [*chat().messages, Message(role="assistant", content=begun)]
    prompt, model = Chat(messages=messages, tools=TOOLS, continue_final_message=True), real.model
    request = model.prepare(prompt, Sampling(), 4096)
    thinks = bool(real.thought) and "<think>" in begun
    token_ids = real.theirs.encode(".\n</think>\n\n" * thinks + real.call, add_special_tokens=False)
    matcher = GrammarCompiler(model.tokenizer, model.info.vocab_size).compile(request.params.grammar)
    (eos,) = model.info.eos_token_ids
    for token_id in [*token_ids, eos]:
        assert allowed_next(matcher, eos)[token_id]
        matcher.advance(token_id)
    answer = answer_to(model, request, [*token_ids, eos])
    assert (answer.text, answer.reasoning, answer.finish_reason) == ("", "." * thinks, "tool_calls")
