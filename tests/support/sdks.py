"""OpenAI's and Anthropic's SDKs, set to check every reply against their own types."""

import anthropic
import openai

from support.chats import SCHEMAS, SHORT_TOOLS, served
from support.checkpoints import EOS

STRICT = {"api_key": "-", "max_retries": 0, "_strict_response_validation": True}
FUNCTIONS = [
    {"name": each.name, "description": each.description, "parameters": SCHEMAS[each.name]}
    for each in SHORT_TOOLS
]
CHAT_TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **each} for each in FUNCTIONS]
ANTHROPIC_TOOLS = [
    {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
    for each in FUNCTIONS
]


def openai_client(router, **options):
    return openai.AsyncOpenAI(base_url=f"http://{router.addresses.http}/v1", **STRICT | options)


def anthropic_client(router, **options):
    return anthropic.AsyncAnthropic(base_url=f"http://{router.addresses.http}", **STRICT | options)


async def thinker(cluster, folder):
    """A router, and the options with which its random model thinks briefly and then ends its calls."""
    router = await cluster.router(await cluster.pod("decode", folder=folder), folder=folder)
    return router, {"seed": 3, "logit_bias": {served(folder).tokenizer.token_id("</think>"): 5, EOS: 3}}
