"""The HTTP status of each error, on the OpenAI and Anthropic routes."""

from despina.api.errors import BodyTooLarge
from despina.errors import DespinaError, NotFound, Overloaded, Unauthenticated, Unavailable

_STATUSES = {
    Unauthenticated: 401,
    NotFound: 404,
    BodyTooLarge: 413,
    Overloaded: 429,
    Unavailable: 503,
}


def status_of(error: DespinaError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)
