"""Requests' ids, and their lines in the log."""

import logging
import re
import secrets
import time
from collections.abc import Mapping
from itertools import count
from typing import Any

from despina.protocol.tensors import Array
from despina.system.logs import request_id

logger = logging.getLogger(__name__)

_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_PREFIX, _numbers = secrets.token_hex(4), count(1)
_LOGGED_CHARS = 2**16


def set_id(given_id: str) -> None:
    """The client's own id, if it is fit for a header and a log, or else a new one."""
    is_fit = _ID.fullmatch(given_id)
    request_id.set(given_id if is_fit else f"{_PREFIX}-{next(_numbers)}")


def log_end(route: str, status: int | str, began: float) -> None:
    milliseconds = round((time.monotonic() - began) * 1000, 1)
    fields = {"route": route[:300], "status": status, "duration_ms": milliseconds}
    logger.info("%s: %s in %s ms", *fields.values(), extra={"fields": fields})


def log_prompt(prompt: Any) -> None:
    logger.info("Prompt: %s", repr(prompt)[:_LOGGED_CHARS])


def log_texts(inputs: Mapping[str, Array]) -> None:
    log_prompt({name: x.ravel().tolist() for name, x in inputs.items() if x.dtype.kind == "O"})
