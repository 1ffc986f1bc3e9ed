"""Every error that despina raises on purpose. Each message names the cause and the remedy.

DespinaError
├── StartupError      the model or server cannot start as asked
├── InvalidRequest    the request is at fault; others are unaffected
│   └── PromptTooLong it leaves no room for any output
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
        super().__init__(problem)
        self.problem = problem
        self.param = param

    def __str__(self) -> str:
        return f"{self.param} {self.problem}" if self.param else self.problem


class PromptTooLong(InvalidRequest):
    """Frameworks look for this one, and answer it by trimming the history."""

    def __init__(
        self,
        num_tokens: int,
        max_seq_len: int,
        *,
        is_estimate: bool = False,
        can_truncate: bool = False,
    ) -> None:
        remedy = ", output included. Shorten it, or raise --max-seq-len."
        remedy = ". Shorten it, or set truncate_prompt_tokens to -1." if can_truncate else remedy
        super().__init__(
            f"has {'about ' * is_estimate}{num_tokens} tokens, but the maximum sequence length is "
            f"{max_seq_len}{remedy}",
            param="prompt",
        )
        self.num_tokens, self.max_seq_len = num_tokens, max_seq_len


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
        error.param = error.param and names.get(error.param, error.param)
        raise
