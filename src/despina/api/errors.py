"""What a client is told of an error."""

import logging
import os
import re

from despina.errors import DespinaError, InvalidRequest, Unauthenticated, Unavailable, last_message

logger = logging.getLogger(__name__)

_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)+")
_PATH = re.compile(r"(?<![\w/:.~-])/(?P<top>[^\s/'\"]+)/(?:[^\s/'\"]+/)*(?=[^\s/])")


class BodyTooLarge(InvalidRequest):
    def __init__(self, limit: int, what: str = "The body is") -> None:
        super().__init__(f"{what} over {limit} bytes. Send less, or raise --max-body-bytes.")


def client_message(error: DespinaError) -> str:
    """With no traceback and no folder of this machine. Those, and all failures, go to the log."""
    whole = last_message(error)
    told = _TRACEBACK.sub("", whole).strip()
    told = _PATH.sub(lambda found: "" if os.path.lexists(f"/{found['top']}") else found[0], told)
    if error.code == "INTERNAL" or told != whole.strip():
        logger.warning("The request failed: %s", whole)
    return told


def error_headers(error: DespinaError) -> dict[str, str]:
    if isinstance(error, Unauthenticated):
        return {"WWW-Authenticate": "Bearer"}
    return {"Retry-After": "1"} if isinstance(error, Unavailable) else {}
