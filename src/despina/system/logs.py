"""One format for the logs of all processes: lines to read, or JSON."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import NamedTuple

# Of the request that this task works for.
request_id: ContextVar[str] = ContextVar("request_id", default="")

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class Logging(NamedTuple):
    level: int = logging.INFO
    file: str | None = None  # Or else standard error.
    as_json: bool = False


_current = Logging()


def configure_logging(settings: Logging, source: str = "despina") -> None:
    global _current
    _current, file = settings, settings.file
    handler = logging.FileHandler(file, errors="replace") if file else logging.StreamHandler()
    handler.setFormatter(_Formatter(source, settings.as_json))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("despina").setLevel(settings.level)


def current_logging() -> Logging:
    """The settings that make a child process log as this one does."""
    return _current._replace(level=logging.getLogger("despina").getEffectiveLevel())


class _Formatter(logging.Formatter):
    """A record's `fields`, if it has any, are further keys in JSON."""

    def __init__(self, source: str, as_json: bool) -> None:
        super().__init__()
        self._source, self._as_json = source, as_json

    def format(self, record: logging.LogRecord) -> str:
        message, request = super().format(record), request_id.get()
        if not self._as_json:
            # Quoted input must neither forge a log record nor send escapes to a terminal.
            text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], message).replace("\n", "\n  ")
            source = f"{self._source} [{request}]" if request else self._source
            return f"{self.formatTime(record)} {record.levelname} {source}: {text}"
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": time,
            "level": record.levelname,
            "source": self._source,
            "message": message,
        }
        return json.dumps(entry | {"request_id": request or None} | getattr(record, "fields", {}))
