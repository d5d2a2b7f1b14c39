"""Log lines as text or JSON, with named fields. No field ever holds a prompt or an answer."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from kvrelay_core import output
from kvrelay_core.settings import LogSettings

_OWN_PACKAGES = (
    "kvrelay",
    "kvrelay_core",
    "router_service",
    "prefill_service",
    "decode_service",
    "kvtransfer",
    "pod_engine",
)


def about(request_id: str, **fields: object) -> dict[str, Any]:
    """The `extra` of a log call."""
    given = {
        name: value for name, value in {"request_id": request_id, **fields}.items() if value not in (None, "")
    }
    return {
        "fields": {
            name: round(value, 1) if isinstance(value, float) else value for name, value in given.items()
        }
    }


def set_up(service: str, settings: LogSettings) -> None:
    """From here on, no write to stdout or stderr waits. So leave by `output.exit_now`, not `os._exit`."""
    formatter = (_Json if settings.log_format == "json" else _Text)(service)

    def describe_gap(num_lines: int) -> str:
        message = "Dropped log lines that could not be written in time"
        record = {"levelname": "WARNING", "msg": message, "fields": {"lines": num_lines}}
        return formatter.format(logging.makeLogRecord(record))

    output.never_block(describe_gap)
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))  # libraries chatter below it
    logging.captureWarnings(True)
    for package in _OWN_PACKAGES:
        logging.getLogger(package).setLevel(level)


class _Text(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__(f"%(asctime)s {service:7} %(levelname)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {}).items()
        return super().formatMessage(record) + "".join(f" {name}={_word(value)}" for name, value in fields)


class _Json(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _word(value: object) -> str:
    """A client's text is quoted, so that it can't pass for another field or line."""
    text = str(value)
    return text if text.isprintable() and not set(text) & set(' "=') else json.dumps(text)
