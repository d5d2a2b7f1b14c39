"""Puts a pod's problem, which may be gRPC's own text, into a short state and a plain cause."""

import re

# The first pattern that matches gives the state, and what follows "the decode pod HOST:PORT".
_CONDITIONS = (
    (r"not reached yet", "starting", "has not been reached yet"),
    (r"draining", "draining", "is finishing its requests before it stops"),
    (r"unreachable \((?:UNAUTHENTICATED|FAILED_PRECONDITION): (.*)\)", "not used", r"is not used: \1"),
    (r"unreachable \(\w+: (.*--pod-tls.*)\)", "down", r"can't be reached: \1"),
    (r"unreachable.*(DEADLINE_EXCEEDED|time.?out|timed out)", "silent", "does not answer, and may be frozen"),
    (r"unreachable.*(resolv|resolution|DNS)", "down", "has a name that can't be resolved"),
    (r"unreachable", "down", "has stopped, or can't be reached"),
)


def condition(problem: str | None) -> dict[str, str]:
    if problem is None:
        return {"state": "ready", "cause": ""}
    for pattern, state, cause in _CONDITIONS:
        if match := re.match(pattern, problem, re.IGNORECASE | re.DOTALL):
            return {"state": state, "cause": match.expand(cause)}
    return {"state": "not used", "cause": f"is not used: {problem}"}
