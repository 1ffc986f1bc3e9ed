"""The limit on open files."""

import resource
from contextlib import suppress


def allow_many_connections() -> None:
    """Each connection takes a descriptor, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
