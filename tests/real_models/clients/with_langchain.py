from exercise import FACTS, MODEL, QUESTION, WEATHER, Person, get_weather, messages, report
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

model = ChatOpenAI(model=MODEL)


def chat():
    return model.invoke(messages(QUESTION)).text


def stream():
    return [chunk.text for chunk in model.stream(messages(QUESTION))]


def tools():
    return create_agent(model, [get_weather]).invoke({"messages": messages(WEATHER)})["messages"][-1].text


def structured():
    return model.with_structured_output(Person).invoke(messages(FACTS))


report(chat, stream, tools, structured)
