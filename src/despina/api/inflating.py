"""Decompressing what clients send, within a limit."""

import zlib

from despina.errors import InvalidRequest

WINDOW_BITS = {"gzip": 31, "deflate": 15}


class TooLarge(InvalidRequest):
    def __init__(self, limit: int, what: str = "The body is") -> None:
        super().__init__(f"{what} over {limit} bytes. Send less, or raise --max-body-bytes.")


def inflated(data: bytes, coding: str, limit: int) -> bytes:
    """`coding` is one of `WINDOW_BITS`."""
    # Some clients' "deflate" lacks zlib's header.
    bare = coding == "deflate" and data[:1] != b"" and data[0] & 0xF != zlib.DEFLATED
    inflater = zlib.decompressobj(-15 if bare else WINDOW_BITS[coding])
    try:
        plain = inflater.decompress(data, limit + 1)
    except zlib.error:
        plain = b""
    if len(plain) > limit:
        raise TooLarge(limit, "The request inflates to")
    if not inflater.eof:
        raise InvalidRequest("The request is cut short, or is not encoded as its headers say.")
    return plain
