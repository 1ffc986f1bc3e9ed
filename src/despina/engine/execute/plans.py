"""A pass's rows, samples and work items, on their way to the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.execute.graphs import Eager
from despina.engine.execute.slot_state import DeviceSlotState, upload
from despina.kernels.interface import Batch, Int32Array, MediaRows, Spans
from despina.models.decoder import Planner

# The fields of a sample. The position is the new token's, and a draft may stand there.
ROW, POSITION, SLOT, HAS_DRAFT = range(4)


class Plan(NamedTuple):
    """Each part is at a fixed place, for a given number of rows."""

    words: Tensor  # The samples, the places, and the first planner's work: they take one copy.
    other_work: list[Tensor]
    rows: int
    samples_shape: tuple[int, int]  # Field, sample.
    places_shape: tuple[int, int]

    def samples(self, count: int) -> Tensor:
        """[field, sample]"""
        return self._parts()[0].view(self.samples_shape)[:, :count]

    def sampled_rows(self, count: int) -> Tensor:
        return self.words[:count]

    @property
    def places(self) -> Tensor:
        """[(slot, position, and perhaps an entry in multimodal RoPE's table), row]"""
        return self._parts()[1].view(self.places_shape)[:, : self.rows]

    @property
    def work(self) -> list[Tensor]:
        return [self._parts()[2], *self.other_work]

    def _parts(self) -> list[Tensor]:
        first, second = (a * b for a, b in (self.samples_shape, self.places_shape))
        return [*self.words.tensor_split([first, first + second])]


class Plans:
    """For some layers. Those with equal planners share their work items."""

    def __init__(
        self,
        name: str,
        planners: Sequence[Planner],
        groups: Sequence[int],
        state: DeviceSlotState,
        mode: Eager,
        max_samples: int,
    ) -> None:
        self._name, self._state, self._mode = name, state, mode
        self._planners = [*dict.fromkeys(planners)]
        # For each layer, which work and which block table it reads.
        self._sources = [*zip(map(self._planners.index, planners), groups, strict=True)]
        self._stride = _aligned(max_samples)

    def samples(self, spans: Spans, sampled: Int32Array) -> Int32Array:
        """After those spans."""
        samples = np.zeros((4, self._stride), np.int32)
        samples[SLOT] = -1
        samples[:HAS_DRAFT, : len(sampled)] = (
            spans.counts.cumsum()[sampled] - 1,
            (spans.starts + spans.counts)[sampled],
            spans.slots[sampled],
        )
        return samples

    @staticmethod
    def places(spans: Spans, rows: int) -> Int32Array:
        places = np.zeros((2, _aligned(rows)), np.int32)
        slots, positions = spans.slots.repeat(spans.counts), spans.starts
        if len(slots) > len(positions):
            first_rows = spans.counts.cumsum() - spans.counts
            positions = (positions - first_rows).repeat(spans.counts) + np.arange(len(slots))
        places[:, : len(slots)] = slots, positions
        places[0, len(slots) :] = -1
        return places

    def place(self, spans: Spans, rows: int, samples: Int32Array, places: Int32Array) -> Plan:
        work, *others = (planner(spans, params) for planner, params in self._planners)
        other_work = [self._mode.place(x, f"{self._name} {at}") for at, x in enumerate(others)]
        words = np.concatenate([samples.ravel(), places.ravel(), work])
        shapes = (len(samples), samples.shape[1]), (len(places), places.shape[1])
        return Plan(self._mode.place(words, self._name), other_work, rows, *shapes)

    def add_outcomes(self, plan: Plan, samples: Int32Array, places: Int32Array) -> None:
        """To each word, that of `DeviceSlotState.outcomes` whose index stands in its place."""
        indices = upload(np.concatenate([samples.ravel(), places.ravel()]), plan.words.device)
        plan.words[: len(indices)] += torch.index_select(self._state.outcomes.view(-1), 0, indices)

    def batches(
        self,
        plan: Plan,
        decode_only: bool,
        prompt_embeddings: Tensor | None = None,
        media: Sequence[MediaRows] = (),
    ) -> list[Batch]:
        """By layer."""
        (slots, positions, *rope), works, state = plan.places, plan.work, self._state
        batches = {
            (work, group): Batch(
                *(slots, positions, works[work], decode_only, state.tokens),
                state.block_tables[group],
                prompt_embeddings,
                rope[0] if rope else None,
                media,
            )
            for work, group in set(self._sources)
        }
        return [batches[each] for each in self._sources]


def _aligned(words: int) -> int:
    """Triton compiles a kernel anew for an address that is not a multiple of 16 bytes."""
    return -(-words // 4) * 4
