from exercise import FACTS, MODEL, QUESTION, SYSTEM, WEATHER, Person, get_weather, report
from pydantic_ai import Agent


def agent(**options):
    return Agent(f"openai:{MODEL}", instructions=SYSTEM, **options)


def chat():
    return agent().run_sync(QUESTION).output


def stream():
    return list(agent().run_stream_sync(QUESTION).stream_text(delta=True, debounce_by=None))


def tools():
    return agent(tools=[get_weather]).run_sync(WEATHER).output


def structured():
    return agent(output_type=Person).run_sync(FACTS).output


report(chat, stream, tools, structured)
