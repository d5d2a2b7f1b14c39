"""A draft model through `kvrelay serve`."""

from kvrelay import Client, Sampling
from support.checkpoints import make_tiny, random_prompt
from support.engine import Driver


def test_both_pods_find_it_by_a_relative_path_and_share_its_weights(processes, tiny, tmp_path):
    size = (make_tiny(tmp_path / "small", intermediate_size=4096) / "model.safetensors").stat().st_size
    flags = ["--draft-model=small", "--draft-quantize=none", "--local-prefill-tokens=0"]
    server, prompt, params = (
        processes.start("serve", tiny, *flags),
        random_prompt(70),
        {"seed": 1, "temperature": 9},
    )
    with Client(server.address()) as client:
        answer = client.generate(prompt, Sampling(max_tokens=12, ignore_eos=True, **params))
    plain = Driver.real(tiny, draft_tokens=0)
    assert list(answer.token_ids) == plain.token_ids(plain.run(prompt, max_tokens=12, **params))
    assert (answer.trace.placement, answer.trace.drafted_tokens > 0) == ("remote", True)
    mapped = [
        sum(each.rss for each in pod.memory_maps() if "kvrelay-weights" in each.path)
        for pod in server.children()
    ]
    assert sum(own >= size / 2 for own in mapped) == 2  # it is float32 in its file, and bfloat16 there
