"""The bytes in flight: the memory that all unanswered requests hold, over HTTP and gRPC."""

from typing import Self

from despina.errors import Overloaded

MAX_BYTES_IN_FLIGHT = 2**32
SMALL_REQUEST_BYTES = 2**20  # Larger requests leave an eighth of the limit to these.


class Reservation:
    """One request's share of the bytes in flight, until the `with` block is left."""

    _in_flight = 0

    def __init__(self) -> None:
        self.num_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def add(self, num_bytes: int) -> None:
        self.resize(self.num_bytes + num_bytes)

    def resize(self, num_bytes: int) -> None:
        growth, limit = num_bytes - self.num_bytes, MAX_BYTES_IN_FLIGHT
        if num_bytes > SMALL_REQUEST_BYTES:
            limit -= limit // 8
        if growth > 0 and Reservation._in_flight + growth > limit:
            raise Overloaded(f"Unanswered requests would hold over {limit} bytes. Try again later.")
        self.num_bytes = num_bytes
        Reservation._in_flight += growth
