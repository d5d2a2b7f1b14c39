import importlib.metadata

import transformers

from support.chats import HELLO


async def test_the_tokenizers_routes_agree_with_transformers(cluster):
    router, theirs = await cluster.router(), transformers.AutoTokenizer.from_pretrained(cluster.folder)
    text = "The ferry é left<|end|>"
    for special in (True, False):
        ids = theirs.encode(text, add_special_tokens=special)
        _, reply = await router.post(
            "/tokenize", prompt=text, add_special_tokens=special, return_token_strs=True
        )
        strings = theirs.convert_ids_to_tokens(ids)
        assert reply == {"count": len(ids), "max_model_len": 32768, "tokens": ids, "token_strs": strings}
        assert await router.post("/detokenize", tokens=ids) == (200, {"prompt": theirs.decode(ids)})
    for opens in (True, False):
        _, reply = await router.post("/tokenize", messages=HELLO, add_generation_prompt=opens)
        assert reply["tokens"] == theirs.apply_chat_template(HELLO, add_generation_prompt=opens)["input_ids"]
    begun = [*HELLO, {"role": "assistant", "content": "The", "prefix": True}]
    _, reply = await router.post("/tokenize", messages=begun)
    assert reply["tokens"] == theirs.apply_chat_template(begun, continue_final_message=True)["input_ids"]

    _, info = await router.get("/tokenizer_info")
    assert (info["eos_token"], info["chat_template"]) == (theirs.eos_token, theirs.chat_template)
    assert await router.get("/version") == (200, {"version": importlib.metadata.version("kvrelay")})


async def test_their_errors_name_the_field(cluster):
    router = await cluster.router()
    for path, body, status, param in [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "A", "messages": HELLO}, 400, "prompt"),
        ("/tokenize", {"messages": []}, 400, "messages"),
        ("/tokenize", {"messages": HELLO, "chat_template": "Hi"}, 400, "chat_template"),
        ("/tokenize", {"prompt": "A", "model": "gpt"}, 404, "model"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/detokenize", {"tokens": [10**12]}, 400, "tokens"),
    ]:
        got, reply = await router.post(path, **body)
        assert (got, reply["error"]["param"]) == (status, param)
