"""What each client is asked. A script beside this one has a function for each case, and prints the outcomes.

The scripts run in the clients' own environment. They find the server by the clients' usual variables.
"""

import json
import os
import sys
import traceback
from pathlib import Path

from pydantic import BaseModel

ASKED = json.loads(Path(__file__).with_name("asked.json").read_text())
MODEL = os.environ["MODEL"]
SYSTEM, THINKING_SYSTEM = ASKED["system"], ASKED["thinking_system"]
QUESTION, WEATHER, FACTS = ASKED["question"], ASKED["weather"], ASKED["facts"]

cities = []  # that the tool was called with


class Person(BaseModel):
    name: str
    age: int


def get_weather(city: str) -> str:
    """The current weather in a city."""
    cities.append(city)
    return ASKED["forecast"]


def messages(question, system=SYSTEM):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def report(*cases):
    outcomes = {}
    for case in cases:
        cities.clear()
        try:
            outcomes[case.__name__] = {"value": case(), "cities": list(cities)}
        except Exception:
            outcomes[case.__name__] = {"error": traceback.format_exc()}
    Path(sys.argv[1]).write_text(json.dumps(outcomes, default=BaseModel.model_dump))


def _stay_on_this_machine(event, arguments):
    """A later version of a client may call home in a way that no variable has turned off."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"a client looked up {arguments[0]}")


sys.addaudithook(_stay_on_this_machine)
