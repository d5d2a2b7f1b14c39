"""The router's reading of a checkpoint's tokenizer, template and defaults, against transformers."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvrelay import Chat, Message, Sampling
from kvrelay_core.errors import InvalidRequestError, SetupError
from support.chats import served
from support.checkpoints import copy_with

MESSAGES = [
    {"role": "user", "content": "Größe <b>&</b> 🙂?"},
    {"role": "assistant", "content": " 42\n"},
    {"role": "user", "content": "Why?"},
]
CHAT = Chat(messages=[Message(**message) for message in MESSAGES])


def spell(model, token_ids):
    return b"".join(map(model.tokenizer.token_bytes, token_ids)).decode(errors="replace")


@pytest.fixture(scope="module")
def both(smollm2):
    # AutoTokenizer would put GPT-2's pre-tokenizer in place of the one in SmolLM2's tokenizer.json.
    return served(smollm2), PreTrainedTokenizerFast.from_pretrained(smollm2)


def test_smollm2s_chat_equals_transformers(both):
    ours, theirs = both
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert ours.tokenize(CHAT) == expected
    assert (ours.info.eos_token_ids, ours.info.context_length) == ((2,), 8192)


@given(st.lists(st.one_of(st.integers(0, 300), st.integers(0, 49151)), max_size=30))
def test_smollm2s_text_equals_transformers(both, token_ids):
    assert spell(both[0], token_ids) == both[1].decode(token_ids, skip_special_tokens=True)
    spelled = b"".join(map(both[0].tokenizer.spelled_bytes, token_ids)).decode(errors="replace")
    assert both[0].tokenizer.decode(token_ids) == spelled == both[1].decode(token_ids)


@pytest.mark.parametrize("token_id", [-1, 49152, 2**40])
def test_an_id_outside_the_vocabulary_is_not_decoded(both, token_id):
    with pytest.raises(InvalidRequestError, match=f"tokens has token id {token_id}"):
        both[0].tokenizer.decode([5, token_id])


@pytest.mark.parametrize(
    ("count", "max_tokens", "num_kept"),
    [(1, 5, 1), (3000, 5, 3000), (-1, 96, 4000), (-1, None, 4095), (-1, 0, 4096)],
)
def test_truncation_keeps_the_last_tokens_of_a_text_of_any_length(both, count, max_tokens, num_kept):
    text = "".join(f"Größe {number * number} 🙂,\n\n  and so on" for number in range(1000))
    sampling = Sampling(truncate_prompt_tokens=count, max_tokens=max_tokens)
    token_ids = both[0].prepare("word " * 2_000_000 + text, sampling, 4096).token_ids
    assert list(token_ids) == both[1].encode(text)[-num_kept:]
    assert list(both[0].prepare(CHAT, sampling, 4096).token_ids) == both[0].tokenize(CHAT)[-num_kept:]


def test_max_tokens_is_cut_to_the_context_only_on_request(both):
    def max_tokens(num_prompt, asked, **options):
        return both[0].prepare([5] * num_prompt, Sampling(max_tokens=asked), 100, **options).params.max_tokens

    assert [max_tokens(30, asked, cuts_max_tokens=True) for asked in (9, 10**6)] == [9, 70]
    with pytest.raises(InvalidRequestError, match="max_tokens must be from 0 to 70"):
        max_tokens(30, 71)
    with pytest.raises(InvalidRequestError, match="prompt has 100 tokens"):
        max_tokens(100, 9, cuts_max_tokens=True)


@pytest.mark.parametrize("metaspace", [False, True])
def test_sentencepiece_tokens_keep_their_spaces_and_a_chat_gets_no_second_bos(tiny, tmp_path, metaspace):
    vocab = {token: index for index, token in enumerate(["<s>", "▁", "▁a", "a", "b", "<0xC3>", "<0xA9>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    d = tokenizers.decoders
    steps = (
        [d.Metaspace(), d.ByteFallback()]
        if metaspace
        else [d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)]
    )
    tokenizer.decoder = d.Sequence(steps)
    folder = copy_with(
        tiny, tmp_path, "tokenizer_config.json", chat_template="{{ bos_token }}b", bos_token="<s>"
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    model, token_ids = served(folder), [2, 4, 1, 1, 5, 6, 0, 2]
    assert "b" + spell(model, token_ids) == tokenizer.decode([4, *token_ids]) == "b ab  é a"
    assert model.tokenize("b") == model.tokenize(CHAT) == [0, 4]
    assert model.tokenize("") == []
    assert model.tokenize("b", add_special_tokens=False) == [4]
    assert model.prepare(CHAT, Sampling(add_special_tokens=True), 100).token_ids == (0, 0, 4)


def test_a_template_file_with_the_usual_helpers_renders_as_in_transformers(tiny, tmp_path):
    (copy_with(tiny, tmp_path) / "chat_template.jinja").write_text(
        "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n"
        "{% generation %}{{ m | tojson }}{% endgeneration %}{{ eos_token }}\n{% endfor %}"
        "{{ strftime_now('%%') }}{% if tools is none %}!{% endif %}"
    )
    text = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(MESSAGES, tokenize=False)
    assert served(tmp_path).tokenize(CHAT) == served(tmp_path).tokenize(text)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has none; send text"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ([{"name": "default", "template": "{{ ''.__class__.__mro__ }}"}], "unsafe"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_the_requests_error(tiny, tmp_path, template, message):
    model = served(copy_with(tiny, tmp_path, "tokenizer_config.json", chat_template=template))
    with pytest.raises(InvalidRequestError, match=message):
        model.tokenize(CHAT)


def test_generation_config_gives_eos_ids_and_defaults(tiny, tmp_path):
    changes = {"eos_token_id": [7, 9], "do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1}
    model = served(copy_with(tiny, tmp_path, "generation_config.json", **changes))
    params = model.prepare([5], Sampling(stop_token_ids=[3]), 100).params
    assert (params.temperature, params.repetition_penalty, sorted(params.stop_token_ids)) == (
        0,
        1.1,
        [1, 3, 7, 9],
    )
    assert model.prepare([5], Sampling(temperature=0.2), 100).params.temperature == 0.2


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("generation_config.json", {"top_p": 7}, r"generation_config\.json: top_p must be"),
        ("generation_config.json", {"temperature": "hot"}, "temperature must be a number"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("tokenizer_config.json", {"chat_template": "{% if %}"}, "cannot read the chat template"),
        ("tokenizer.json", {"model": 3}, "cannot read the tokenizer"),
    ],
)
def test_a_broken_file_is_named(tiny, tmp_path, file, change, message):
    with pytest.raises(SetupError, match=message):
        served(copy_with(tiny, tmp_path, file, **change))
