"""Reads IN: each line becomes a request to send, or the reason why it can't be sent."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_core.errors import SetupError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
# A result is one JSON object, and streaming can't change the answer.
_STREAM_FIELDS = ("stream", "stream_options")

CustomId = str | int


@dataclass(frozen=True)
class Failure:
    code: str
    message: str
    param: str | None = None


@dataclass(frozen=True)
class Request:
    route: str
    body: str  # JSON


@dataclass(frozen=True)
class Entry:
    line: int
    custom_id: CustomId | None
    content: Request | Failure

    @property
    def digest(self) -> str:
        """Names a request by what it asks, so that its result is found wherever its line has moved."""
        if isinstance(self.content, Request):
            named = json.dumps([self.custom_id, self.content.route]) + self.content.body
        else:
            named = str(self.line)
        return hashlib.sha256(named.encode()).hexdigest()[:32]


def read_entries(path: Path) -> Iterator[Entry]:
    first_lines: dict[CustomId, int] = {}
    try:
        if path.exists() and not path.is_file():
            raise SetupError(f"IN is read twice, so it must be a regular file, and {path} is not")
        with path.open("rb") as file:
            for line, text in enumerate(file, 1):
                if text.decode("utf-8-sig", "replace").strip():
                    yield _entry(line, text, first_lines)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def _entry(line: int, text: bytes, first_lines: dict[CustomId, int]) -> Entry:
    fields = _parse(text)
    if isinstance(fields, Failure):
        return Entry(line, None, fields)
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, CustomId) or isinstance(custom_id, bool) or custom_id == "":
        return Entry(line, None, _wrong("custom_id", "a string that names the request", custom_id))
    if (first := first_lines.setdefault(custom_id, line)) != line:
        # Its result has no custom_id, so that it can't hide the first one's from a reader who looks that up.
        message = f"custom_id {_brief(custom_id)} is already that of line {first}"
        return Entry(line, None, Failure("duplicate_custom_id", message, "custom_id"))
    return Entry(line, custom_id, _request(fields))


def _parse(text: bytes) -> dict[str, Any] | Failure:
    try:
        fields = json.loads(text.decode("utf-8-sig").rstrip())
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save the file as UTF-8"
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except (RecursionError, ValueError):
        problem = "is nested too deeply, or has too long a number"
    else:
        if isinstance(fields, dict):
            return fields
        problem = "is not a JSON object"
    return Failure("invalid_json_line", f"the line {problem}")


def _request(fields: dict[str, Any]) -> Request | Failure:
    method, url, body = (fields.get(name) for name in ("method", "url", "body"))
    if method is not None and str(method).strip().upper() != "POST":
        return _wrong("method", "POST", method)
    # Azure's batch files leave out the /v1.
    route = "/v1/" + str(url).strip().strip("/").removeprefix("v1/")
    if route not in ROUTES:
        return _wrong("url", f"one of {', '.join(ROUTES)}", url)
    if not isinstance(body, dict):
        return _wrong("body", "a JSON object", body)
    return Request(route, json.dumps({name: body[name] for name in body if name not in _STREAM_FIELDS}))


def _wrong(name: str, wanted: str, value: Any) -> Failure:
    if value is None:
        return Failure("missing_required_parameter", f"{name} is missing; it must be {wanted}", name)
    return Failure(f"invalid_{name}", f"{name} must be {wanted}, not {_brief(value)}", name)


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:80]}..."
