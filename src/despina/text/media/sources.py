"""The bytes of the file that a request names, if the server's settings allow it."""

import asyncio
import binascii
from base64 import b64decode
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aiohttp

from despina.errors import InvalidRequest
from despina.system.spelling import quoted
from despina.version import __version__

MAX_FILE_BYTES = 2**25
FETCH_TIMEOUT_S = 15


def is_url(given: bytes) -> bool:
    return given.startswith((b"data:", b"http:", b"https:", b"file:"))


class MediaSources:
    """An error's problem continues "... an image that"."""

    def __init__(self, domains: Sequence[str], folder: str | None) -> None:
        self._domains = [each.strip().lower() for each in domains]
        self._folder = Path(folder).expanduser().resolve() if folder else None

    async def read(self, url: str) -> bytes:
        match url[:8].partition(":")[0].lower():
            case "data":
                return await asyncio.to_thread(_inline, url)
            case "http" | "https":
                return await self._fetch(url)
            case "file":
                return await asyncio.to_thread(self._local, url)
        raise InvalidRequest(
            f"is at {quoted(url)}, which is not a data:, http:, https: or file: URL. Send it as "
            "data:image/jpeg;base64,..."
        )

    async def _fetch(self, url: str) -> bytes:
        body = bytearray()
        try:
            async with (
                aiohttp.ClientSession(
                    timeout=aiohttp.ClientTimeout(FETCH_TIMEOUT_S),
                    headers={"User-Agent": f"despina/{__version__}"},
                    middlewares=[self._if_allowed],
                ) as session,
                session.get(url, raise_for_status=True) as reply,
            ):
                async for part in reply.content.iter_any():
                    check_size(len(body) + len(part))
                    body += part
        except TimeoutError:
            cause = f"it took over {FETCH_TIMEOUT_S} s"
        except aiohttp.TooManyRedirects:
            cause = "it is redirected too often"
        except aiohttp.ClientResponseError as error:
            cause = f"the answer had status {error.status}"
        except (aiohttp.ClientError, ValueError) as error:
            cause = f"{type(error).__name__}: {str(error)[:200]}"
        else:
            return bytes(body)
        raise InvalidRequest(f"cannot be fetched from {quoted(url)}: {cause}. Check the address.")

    async def _if_allowed(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """It sees the first request, and each redirect, before any name is looked up."""
        host = request.url.raw_host or ""
        if not any(fnmatchcase(host, pattern) for pattern in self._domains):
            raise InvalidRequest(
                f"is on the host {quoted(host)}, which this server may not fetch from. Send it as "
                "a data URL, or add the host to --allowed-media-domains."
            )
        return await send(request)

    def _local(self, url: str) -> bytes:
        try:
            parts = urlsplit(url)
            path = Path(unquote(parts.path)).resolve()  # So a link cannot lead out of the folder.
            is_here = parts.netloc in ("", "localhost")
            if not (is_here and self._folder and path.is_relative_to(self._folder)):
                raise InvalidRequest(
                    "is a file that this server may not read. Send it as a data URL, or put it "
                    "under --allowed-local-media-path."
                )
            if path.is_file():
                check_size(path.stat().st_size)
                return path.read_bytes()
        except (OSError, ValueError, RuntimeError):  # The last is for a loop of links.
            pass
        raise InvalidRequest("is not a file that can be read. Check its path.")


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise InvalidRequest(f"is over {MAX_FILE_BYTES} bytes. Compress it, or make it smaller.")


def _inline(url: str) -> bytes:
    header, _, payload = url.partition(",")
    check_size(len(payload) * 3 // 4 - 2)
    try:
        if header.lower().endswith(";base64"):
            return b64decode(unquote(payload), altchars="-_")
    except (binascii.Error, ValueError):
        pass
    raise InvalidRequest("is not valid base64. Send it as data:image/jpeg;base64,...")
