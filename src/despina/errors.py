"""Every error that despina raises on purpose. Each message names the cause and the remedy.

DespinaError
├── StartupError      the model or server cannot start as asked
├── InvalidRequest    the request is at fault; others are unaffected
├── NotFound          the request names a model that is not served
├── Unsupported       the request needs something that despina does not do
└── Unavailable       the engine has stopped, or the server is shutting down
"""

from collections.abc import Mapping


class DespinaError(Exception):
    """An error whose message is fit to show to a user as it is."""


class StartupError(DespinaError):
    pass


class InvalidRequest(DespinaError):
    """`problem` continues a sentence that starts with `param`, when one field is at fault."""

    def __init__(self, problem: str, *, param: str | None = None) -> None:
        super().__init__(f"{param} {problem}" if param else problem)
        self.problem = problem
        self.param = param

    def renamed(self, names: Mapping[str, str]) -> "InvalidRequest":
        """The same error for an interface that spells the field another way."""
        return InvalidRequest(self.problem, param=self.param and names.get(self.param, self.param))


class NotFound(DespinaError):
    pass


class Unsupported(DespinaError):
    pass


class Unavailable(DespinaError):
    pass
