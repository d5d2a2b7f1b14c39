"""With no tokenizer named, and no transformers installed, it can only use the server's."""

import os

from exercise import MODEL, report
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager


def score(task, metric):
    arguments = {
        "model": MODEL,
        "base_url": f"{os.environ['OPENAI_BASE_URL']}/completions",
        "auth_token": os.environ["OPENAI_API_KEY"],  # its tokenizer doesn't read the variable
    }
    tasks = TaskManager(include_path="tasks", include_defaults=False)
    results = simple_evaluate("local-completions", arguments, [task], task_manager=tasks)["results"]
    return results[task][f"{metric},none"]


def loglikelihood():
    return score("choose_capitals", "acc")


def generation():
    return score("write_capitals", "exact_match")


report(loglikelihood, generation)
