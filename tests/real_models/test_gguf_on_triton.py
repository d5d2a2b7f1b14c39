"""A whole GGUF model on the Triton kernels, which takes the interpreter most of a minute."""

import torch

from support.checkpoints import random_prompt
from support.engine import Driver
from support.sides import DEVICE_NAME


def test_a_file_of_mixed_types_gives_the_scores_of_the_native_kernels(packed_gguf):
    def scores(**settings):
        driver = Driver.real(packed_gguf, dtype="float32", **settings)
        job = driver.run(random_prompt(4), max_tokens=1, prompt_logprobs=3)
        return [(entry.logprob, *entry.top_logprobs) for entry in driver.scores(job)]

    torch.testing.assert_close(scores(kernels="triton", device=DEVICE_NAME), scores(), atol=5e-4, rtol=0)
