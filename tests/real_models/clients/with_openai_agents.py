import asyncio

from agents import Agent, Runner, function_tool
from exercise import FACTS, MODEL, QUESTION, SYSTEM, WEATHER, Person, get_weather, report


def agent(**options):
    return Agent(name="Assistant", model=f"openai/{MODEL}", instructions=SYSTEM, **options)


def chat():
    return Runner.run_sync(agent(), QUESTION).final_output


def stream():
    async def pieces():
        events = Runner.run_streamed(agent(), QUESTION).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return [event.delta for event in raw if event.type == "response.output_text.delta"]

    return asyncio.get_event_loop().run_until_complete(pieces())  # the loop that run_sync uses


def tools():
    return Runner.run_sync(agent(tools=[function_tool(get_weather)]), WEATHER).final_output


def structured():
    return Runner.run_sync(agent(output_type=Person), FACTS).final_output


report(chat, stream, tools, structured)
