"""Real checkpoints as llama.cpp converts and quantizes them, through the default split."""

from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.llama_cpp import LlamaCpp
from kvrelay import Client, Sampling
from kvrelay_core.checkpoint import open_checkpoint
from support.checkpoints import ENGLISH, SMOLLM2
from support.oracle import load_oracle

LLAMA_CPP = Path(__file__).parents[2] / "build/llama.cpp"  # where `make bench` builds it too

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("model", [SMOLLM2, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_q4_k_m_stays_close_to_transformers_and_answers_a_chat(model, processes):
    checkpoint = open_checkpoint(model, weights=True)
    path = LlamaCpp(LLAMA_CPP).weights(checkpoint, "q4_k_m")
    prompt = AutoTokenizer.from_pretrained(checkpoint.folder)(ENGLISH)["input_ids"]
    with torch.no_grad():
        logits = load_oracle(checkpoint.folder)(torch.tensor([prompt])).logits[0, :-1]
    theirs = logits.log_softmax(-1).gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]

    with Client(processes.start("serve", path, "--kv-cache-tokens=4096").address()) as client:
        scored = client.generate(ENGLISH, Sampling(max_tokens=1, prompt_logprobs=0))
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        answer = client.generate(chat, Sampling(temperature=0, max_tokens=100))
    assert [entry.token_id for entry in scored.prompt_logprobs] == prompt[1:]
    errors = torch.tensor([entry.logprob for entry in scored.prompt_logprobs]) - theirs
    print(
        f"{model}: log-probabilities are off by {errors.abs().mean():.3f}, and {errors.mean():.3f} on balance"
    )
    assert errors.abs().mean() < 0.4
    assert abs(errors.mean()) < 0.2
    assert "Paris" in answer.text
    assert len(answer.token_ids) < 100  # the file's stop token ended it
