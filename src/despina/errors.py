"""Every error that despina raises on purpose. Each message names the cause and the remedy.

DespinaError
├── StartupError      the model or server cannot start as asked
├── InvalidRequest    the request is at fault; others are unaffected
├── NotFound          the request names a model that is not served
├── AlreadyExists     the request would register a name twice
├── Cancelled, Unknown  a Python model chose these codes
├── Unsupported       the request needs something that despina does not do
├── Unauthenticated   the request lacks the server's API key
└── Unavailable       the engine has stopped, or the server is shutting down
    └── Overloaded    a queue is full
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class DespinaError(Exception):
    """An error whose message is fit to show to a user as it is."""

    code = "INTERNAL"  # Triton's name for the kind.


class StartupError(DespinaError):
    pass


class InvalidRequest(DespinaError):
    """`problem` continues a sentence that starts with `param`, when one field is at fault."""

    code = "INVALID_ARG"

    def __init__(self, problem: str, *, param: str | None = None) -> None:
        super().__init__(f"{param} {problem}" if param else problem)
        self.problem = problem
        self.param = param


class NotFound(DespinaError):
    code = "NOT_FOUND"


class AlreadyExists(DespinaError):
    code = "ALREADY_EXISTS"


class Cancelled(DespinaError):
    code = "CANCELLED"


class Unknown(DespinaError):
    code = "UNKNOWN"


class Unsupported(DespinaError):
    code = "UNSUPPORTED"


class Unavailable(DespinaError):
    code = "UNAVAILABLE"


class Overloaded(Unavailable):
    pass


class Unauthenticated(DespinaError):
    code = "UNAUTHENTICATED"


def last_message(error: DespinaError) -> str:
    """Its text. It lets go of its frames, which hold the request and often the error itself."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return str(error)


def error_with_code(code: str, message: str) -> DespinaError:
    kinds = InvalidRequest, NotFound, AlreadyExists, Cancelled, Unknown, Unsupported, Unavailable
    return next((kind for kind in kinds if kind.code == code), DespinaError)(message)


@contextmanager
def naming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Errors name their field as an interface that spells it another way does."""
    try:
        yield
    except InvalidRequest as error:
        param = error.param and names.get(error.param, error.param)
        raise InvalidRequest(error.problem, param=param) from None
