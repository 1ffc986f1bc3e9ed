"""What the user asked to measure."""

import math
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from despina.errors import DespinaError

MAX_CONCURRENCY = 2**16
MAX_LENGTH = 2**22
MAX_REQUESTS = 10**8

_DEFAULT_CONCURRENCY = 8
_URL_EXAMPLES = "such as http://127.0.0.1:8000 (OpenAI) or grpc://127.0.0.1:8001 (KServe)"


class BenchError(DespinaError):
    """The run cannot start."""


@dataclass(frozen=True, kw_only=True)
class Load:
    """One of `concurrency` and `rate` is set."""

    concurrency: int | None
    rate: float | None
    requests: int
    prompt_tokens: int
    output_tokens: int
    timeout_s: float
    seed: int
    spread: float = 0.0
    shared_prefix_tokens: int = 0
    prompts: str | None = None  # A file, in the place of random ones.


def plan_load(
    *,
    concurrency: int | None,
    rate: float | None,
    requests: int | None,
    prompt_tokens: int,
    output_tokens: int,
    timeout_s: float,
    seed: int,
    spread: float,
    shared_prefix_tokens: int,
    prompts: Path | None,
) -> Load:
    """Check the flags against each other, and fill in those that were left out."""
    if concurrency is not None and rate is not None:
        raise BenchError("--concurrency and --rate are two ways to pace requests. Give one.")
    for flag, count, limit in (
        ("--concurrency", concurrency, MAX_CONCURRENCY),
        ("--requests", requests, MAX_REQUESTS),
        ("--prompt-tokens", prompt_tokens, MAX_LENGTH),
        ("--output-tokens", output_tokens, MAX_LENGTH),
    ):
        if count is not None and not 1 <= count <= limit:
            raise BenchError(f"{flag} must be from 1 to {limit}, not {count}.")
    for flag, amount in (("--rate", rate), ("--timeout", timeout_s)):
        if amount is not None and not 0 < amount < math.inf:
            raise BenchError(f"{flag} must be a finite number above 0, not {amount}.")
    if concurrency and requests and requests < concurrency:
        raise BenchError(
            f"{requests} requests cannot keep {concurrency} in flight. "
            "Raise --requests, or lower --concurrency."
        )
    if rate is not None:
        requests = requests or max(32, math.ceil(min(10 * rate, MAX_REQUESTS)))
    else:
        concurrency = concurrency or min(_DEFAULT_CONCURRENCY, requests or MAX_REQUESTS)
        requests = requests or max(32, 4 * concurrency)
    return Load(
        concurrency=concurrency,
        rate=rate,
        requests=requests,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        timeout_s=timeout_s,
        seed=seed,
        spread=spread,
        shared_prefix_tokens=shared_prefix_tokens,
        prompts=str(prompts) if prompts else None,
    )


@dataclass(frozen=True)
class Address:
    scheme: str  # http, https, grpc or grpcs
    authority: str  # host[:port]
    path: str  # Empty, or with a leading slash and no trailing one.

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"


def parse_url(url: str) -> Address:
    try:
        parts = urlsplit(url.strip())
        port = parts.port
    except ValueError as error:
        raise BenchError(f"The URL is malformed ({error}). Give one {_URL_EXAMPLES}.") from None
    if parts.username is not None or parts.query or parts.fragment:
        raise BenchError("The URL may hold no user, query or fragment. For a key, use --api-key.")
    if parts.scheme not in ("http", "https", "grpc", "grpcs") or not parts.hostname:
        raise BenchError(f"{url!r} needs a scheme and a host. Give a URL {_URL_EXAMPLES}.")
    path = parts.path.rstrip("/")
    if parts.scheme.startswith("grpc") and (path or port is None):
        raise BenchError(
            "A gRPC URL has a port and no path, as in grpc://127.0.0.1:8001. "
            "To name a model, use --model."
        )
    return Address(parts.scheme, parts.netloc, path)
