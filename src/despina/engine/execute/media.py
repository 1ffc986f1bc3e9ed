"""Runs the encoder a little in each step, keeps its results, and finds their rows in a step."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from despina.engine.execute.slot_state import upload
from despina.engine.steps import Changes, Encode
from despina.kernels.interface import Int32Array, MediaRows, Spans
from despina.models.decoder import Decoder
from despina.protocol.generation import EngineInfo
from despina.protocol.media import Media, Placement


class MediaRunner:
    """In a pipeline, only the first stage has the encoder."""

    def __init__(self, model: Decoder, info: EngineInfo) -> None:
        assert info.encoder
        self._model, self._device, self._side = model, model.backend.device, info.encoder.token_side
        self._results: dict[bytes, Tensor] = {}  # By digest: [level, token, hidden].
        self._digest, self._done = b"", 0.0  # Of the media that is under way.
        # By slot: its media, where the last ends, and how far RoPE's positions lag from there on.
        self._placements: list[Sequence[Placement]] = [()] * info.max_batch_size
        self._ends, self._lags = np.zeros((2, info.max_batch_size), np.int32)

    def apply(self, changes: Changes) -> None:
        for arrival in changes.arrivals:
            slot, media = arrival.slot, arrival.media
            self._placements[slot], self._ends[slot] = media, media[-1].end if media else 0
            self._lags[slot] = sum(map(self._positions_saved, media))
        for order in changes.encodes if self._model.encode_media else ():
            self._encode(order)

    def rows(self, spans: Spans) -> list[MediaRows]:
        found = []
        for first_row, slot, chunk in self._unfinished(spans):
            for each in self._placements[slot]:
                start, end = max(each.start, chunk.start), min(each.end, chunk.stop)
                if start < end:
                    row = first_row + start - chunk.start
                    result = self._results.get(each.media.digest)
                    levels = (
                        None if result is None else result[:, start - each.start : end - each.start]
                    )
                    found.append(
                        MediaRows(slice(row, row + end - start), slot, (start, end), levels)
                    )
        return found

    def rope_positions(self, spans: Spans, positions: Int32Array) -> Int32Array:
        """From the rows' positions, their entries in the RoPE table. It writes those of images."""
        rope, entries = self._model.multimodal_rope, positions.copy()
        assert rope
        entries[: spans.counts.sum()] -= self._lags[spans.slots].repeat(spans.counts)
        for first_row, slot, chunk in self._unfinished(spans):
            own, lag = entries[first_row : first_row + len(chunk)], 0
            own[:] = chunk
            for each in self._placements[slot]:
                tokens = np.arange(max(each.start, chunk.start), min(each.end, chunk.stop))
                if len(tokens):
                    at, inner = tokens - chunk.start, tokens - each.start
                    axes = np.stack([0 * inner, *divmod(inner, self._grid(each)[1])], 1)
                    rope.write(first_row + at[0], upload(axes + each.start - lag, self._device))
                    own[at] = rope.first_spare + first_row + at
                lag += self._positions_saved(each)
                own[max(each.end - chunk.start, 0) :] -= self._positions_saved(each)
        return entries

    def _unfinished(self, spans: Spans) -> list[tuple[int, int, range]]:
        """The spans that begin before their last media ends: first row, slot and positions."""
        return [
            (int(spans.counts[:span].sum()), slot, range(start, start + count))
            for span in np.flatnonzero(spans.starts < self._ends[spans.slots])
            for slot, start, count in [(int(column[span]) for column in spans)]
        ]

    def _encode(self, order: Encode) -> None:
        assert self._model.encode_media
        for digest in order.evicted:
            del self._results[digest]
        if media := order.media:
            self._digest, self._done = media.digest, 0.0
            self._encoding = self._model.encode_media(self._normalised(media))
        try:
            while self._done < order.share or order.share == 1:
                self._done = next(self._encoding)
        except StopIteration as end:
            self._results[self._digest] = end.value

    def _normalised(self, media: Media) -> Tensor:
        values = upload(np.frombuffer(media.values, media.dtype).copy(), self._device)
        mean, std = upload(np.array([media.mean, media.std], np.float32), self._device)[:, :, None]
        normalised: Tensor = (values.view(len(mean), -1) - mean) / std
        return normalised.view(media.shape).to(self._model.backend.dtype)

    def _grid(self, placement: Placement) -> list[int]:
        return [size // self._side for size in placement.media.shape[1:]]

    def _positions_saved(self, placement: Placement) -> int:
        """With multimodal RoPE, an image takes only as many positions as its longer side."""
        if not self._model.multimodal_rope:
            return 0
        return placement.media.num_tokens - max(self._grid(placement))
