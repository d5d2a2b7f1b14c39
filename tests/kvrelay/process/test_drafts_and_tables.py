"""N-gram tables and drafts, through `kvrelay serve`."""

import gguf
import torch

from kvrelay import Client, Sampling
from kvrelay_kernels.lane import RowFormat
from support.checkpoints import SMOLLM2, random_prompt, with_tensors
from support.oracle import Oracle, load_oracle
from support.tables import IQ4_NL, random_rows, write_gguf

# With only three tokens to choose from, an answer repeats itself, so that drafts are made and often wrong.
BIAS = {5: 50.0, 6: 50.0, 9: 50.0}


def test_greedy_tokens_equal_transformers_with_a_gguf_table_chunks_hits_and_drafts(
    processes, hybrid, tmp_path
):
    rows = random_rows(RowFormat.IQ4_NL, 2304, 32)
    prefix, shards = "model.layers.1.ple.ple_embedding.ngram_embedding", gguf.dequantize(rows, IQ4_NL)
    values = {
        f"{prefix}.shard_{i}.weight": torch.tensor(part) for i, part in enumerate(shards.reshape(12, -1, 32))
    }
    twin = with_tensors(hybrid, tmp_path / "twin", lambda tensors: tensors.update(values))
    flags = ["--prefill-chunk-size=50", "--ngram-table", write_gguf(tmp_path / "table.gguf", rows).name]
    server = processes.start("serve", hybrid, *flags, "--return-routed-experts")
    oracle, routers = load_oracle(twin), Oracle(twin)
    oracle.generation_config.eos_token_id = None

    def ask(prompt, bias):
        answer = client.generate(
            prompt, Sampling(temperature=0, max_tokens=80, ignore_eos=True, logit_bias=bias)
        )
        options = {"sequence_bias": {(token,): value for token, value in bias.items()}} if bias else {}
        expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=80, do_sample=False, **options)
        assert list(answer.token_ids) == expected[0, len(prompt) :].tolist()
        assert (answer.routed_experts == routers.routes([*prompt, *answer.token_ids])).all()
        return answer

    with Client(server.address()) as client:
        prompt = random_prompt(171)
        first, again = ask(prompt, {}), ask(prompt, BIAS)
        next_turn = ask((*prompt, *again.token_ids, *random_prompt(70, 1)), {})
    assert (first.trace.placement, first.trace.chunks) == ("remote", (50, 50, 50, 20))
    assert (again.usage.cached_tokens, next_turn.usage.cached_tokens) == (160, 240)
    assert 0 < again.trace.accepted_tokens < again.trace.drafted_tokens

    prefill, decode = (pod["lane"] for pod in server.pods())
    assert decode["drafted_tokens"] == sum(
        answer.trace.drafted_tokens for answer in (first, again, next_turn)
    )
    assert decode["draft_windows_checked"] > decode["draft_windows_matched"] > 0 == prefill["drafted_tokens"]
    for lane in (prefill, decode):
        assert lane["misses"] <= 2304  # the whole table fits in the row cache
        assert lane["rows"] > 16 * 170
        assert lane["worst_ns"] > 0


def test_smollm2_gives_the_same_answer_with_drafts_on_and_off(processes):
    text = (
        "The ferry left the harbour a little after six, while the fog still lay on the water. " * 4
        + "The ferry"
    )
    answers = []
    for draft_tokens in (0, 4):
        server = processes.start("serve", SMOLLM2, "--prefill-pods=0", f"--draft-tokens={draft_tokens}")
        with Client(server.address()) as client:
            samplings = [Sampling(temperature=t, seed=3, max_tokens=50, logprobs=2) for t in (0, 0.7)]
            answers.append([client.generate(text, sampling) for sampling in samplings])
    for plain, drafted in zip(*answers, strict=True):
        assert plain.choices == drafted.choices
        assert plain.trace.drafted_tokens == 0 < drafted.trace.accepted_tokens
