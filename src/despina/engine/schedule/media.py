"""Which media have been encoded, and how much encoding a step does. Plain data.

A prompt's chunk stops before media that is not encoded yet. The rest of the step's budget then
goes to the encoder, which may need many steps. So streams go on while a large image is read.
"""

from collections import OrderedDict

from despina.engine.schedule.sequences import Request
from despina.engine.steps import Encode
from despina.protocol.media import EncoderInfo, Media

_LEAST_ROWS = 8  # Of encoding, in a step that has reached some media.


class EncoderCache:
    def __init__(self, info: EncoderInfo) -> None:
        self._info = info
        self._encoded: OrderedDict[bytes, int] = OrderedDict()  # Tokens, least recently used first.
        self._num_tokens = 0
        self._under_way: Media | None = None
        self._share = 0.0  # Of it, that is done.
        self._in_use: set[bytes] = set()  # By the step that is being planned.
        self._orders: list[Encode] = []

    def take_orders(self) -> list[Encode]:
        orders, self._orders, self._in_use = self._orders, [], set()
        return orders

    def chunk(
        self, request: Request, wanted: range, budget: int, most_rows: int
    ) -> tuple[int, int]:
        """Where the chunk ends, and the rows' worth of time that encoding takes beside it.

        The two share the `budget`. To take in media that cannot be cut, the chunk may pass its
        `wanted` end, up to `most_rows`.
        """
        end, spent = wanted.stop, 0
        for placement in request.media:
            start, media = max(placement.start, wanted.start), placement.media
            if start >= min(placement.end, end):
                continue
            if media.digest not in self._encoded:
                spent += self._encode(
                    media, max(budget - (start - wanted.start) - spent, _LEAST_ROWS)
                )
            fits = not self._info.bidirectional or placement.end - wanted.start <= most_rows
            if media.digest not in self._encoded or not fits:
                return start, spent
            self._encoded.move_to_end(media.digest)
            self._in_use.add(media.digest)
            end = max(end, placement.end) if self._info.bidirectional else end
        return end, spent

    def _encode(self, wanted: Media, rows: int) -> int:
        """What has begun is finished first, even if nobody waits for it any more."""
        media, is_new = self._under_way or wanted, self._under_way is None
        cost, before = self._info.rows(media), 0.0 if is_new else self._share
        self._under_way, self._share = media, min(before + rows / cost, 1.0)
        evicted = []
        if self._share == 1:
            evicted = self._make_room(media.num_tokens)
            self._under_way, self._encoded[media.digest] = None, media.num_tokens
        self._orders.append(Encode(media if is_new else None, self._share, evicted))
        return int((self._share - before) * cost)

    def _make_room(self, num_tokens: int) -> list[bytes]:
        self._num_tokens, evicted = self._num_tokens + num_tokens, []
        for digest in [each for each in self._encoded if each not in self._in_use]:
            if self._num_tokens <= self._info.cache_tokens:
                break
            self._num_tokens -= self._encoded.pop(digest)
            evicted.append(digest)
        return evicted
