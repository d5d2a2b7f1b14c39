import anthropic
from exercise import FACTS, MODEL, QUESTION, SYSTEM, THINKING_SYSTEM, WEATHER, Person, get_weather, report

client = anthropic.Anthropic()


def asking(question, system=SYSTEM):
    messages = [{"role": "user", "content": question}]
    return {"model": MODEL, "max_tokens": 2048, "system": system, "messages": messages}


def chat():
    return client.messages.create(**asking(QUESTION)).content[0].text


def stream():
    with client.messages.stream(**asking(QUESTION)) as events:
        return list(events.text_stream)


def tools():
    runner = client.beta.messages.tool_runner(**asking(WEATHER), tools=[anthropic.beta_tool(get_weather)])
    return runner.until_done().content[0].text


def structured():
    return client.messages.parse(**asking(FACTS), output_format=Person).parsed_output


def thinking():
    budget = {"type": "enabled", "budget_tokens": 1024}
    with client.messages.stream(**asking(QUESTION, THINKING_SYSTEM), thinking=budget) as events:
        thought, answer = events.get_final_message().content
    return thought.thinking, answer.text


report(chat, stream, tools, structured, thinking)
