"""A fine-tuned model that has kept its base model's EOS id stops where its chat template ends a turn."""

import shutil

import pytest
import tokenizers

from kvrelay import Chat, Message, Sampling
from kvrelay_core.checkpoint import open_checkpoint
from router_service.request.served_model import ServedModel
from support import llama_cpp
from support.chats import served
from support.checkpoints import EOS, copy_with

BASE_EOS = "<|start|>"  # id 0

# A published template, the special tokens near its turns' ends, and those of them that its model stops at.
ENDS = {
    "Qwen-Qwen3-0.6B": ("<|im_start|>", "<|im_end|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("<|start_header_id|>", "<|eot_id|>"),
    "google-gemma-2-2b-it": ("<start_of_turn>", "<end_of_turn>"),
    "google-gemma-4-31B-it": ("<|turn> <tool_call|>", "<turn|> <|tool_response>"),
    "microsoft-Phi-3.5-mini-instruct": ("<|user|> <|assistant|>", "<|end|>"),
    "GLM-4.6": ("<|assistant|> </arg_value> </tool_call>", "<|user|>"),
    "openai-gpt-oss-120b": ("<|end|> <|message|>", "<|return|> <|call|>"),
    "deepseek-ai-DeepSeek-V3.1": ("<｜User｜> <｜tool▁calls▁end｜>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    "upstage-Solar-Open-100B": ("<|end|> <|tool_call:end|>", "<|calls|>"),
    "llama-cpp-rwkv-world": ("", ""),
}


def stops(tiny, folder, template, tokens, eos=BASE_EOS, special=True):
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(tokens.split())
    copy_with(tiny, folder, "generation_config.json", eos_token_id=tokenizer.token_to_id(eos))
    tokenizer.save(str(folder / "tokenizer.json"))
    path = llama_cpp.source() / f"models/templates/{template}.jinja"
    model = ServedModel(open_checkpoint(str(folder), weights=False, chat_template=str(path)))
    return " ".join(map(tokenizer.id_to_token, model.info.eos_token_ids))


@pytest.mark.parametrize("template", ENDS)
@pytest.mark.slow
def test_a_published_templates_ends_are_found_and_no_other_token(tiny, tmp_path, template):
    others, ends = ENDS[template]
    assert stops(tiny, tmp_path, template, f"{others} {ends}") == f"{BASE_EOS} {ends}".strip()


@pytest.mark.slow
def test_an_end_need_not_be_marked_special_and_is_not_added_just_before_an_eos(tiny, tmp_path):
    assert stops(tiny, tmp_path, "Qwen-Qwen3-0.6B", "<|im_end|>", special=False) == f"{BASE_EOS} <|im_end|>"
    eos = "<|END_OF_TURN_TOKEN|>"
    assert stops(tiny, tmp_path, "Cohere2MoE", f"<|END_TEXT|> <|END_ACTION|> {eos}", eos) == eos


def test_only_a_checkpoint_that_lacks_the_token_gets_it_and_one_warning(smollm2, tmp_path, caplog):
    assert (served(smollm2).info.eos_token_ids, caplog.messages) == ((2,), [])
    shutil.copytree(smollm2, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0.0, "top_k": 40.0}')
    info = served(tmp_path).info
    assert (info.eos_token_ids, info.defaults.top_k) == ((0, 2), 40)
    assert ["Adding <|im_end|> (id 2)" in message for message in caplog.messages] == [True]


async def test_an_answer_ends_with_its_turn(cluster, tiny, tmp_path):
    stale = copy_with(tiny, tmp_path, "generation_config.json", eos_token_id=0)
    router = await cluster.router(await cluster.pod("decode"), folder=stale)
    chat, sampling = (
        Chat(messages=[Message(role="user", content="Hi")]),
        Sampling(max_tokens=5, logit_bias={EOS: 100}),
    )
    answer = await router.client.generate(chat, sampling)
    assert (answer.token_ids, answer.finish_reason) == ((EOS,), "stop")
