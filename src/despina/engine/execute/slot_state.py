"""What the device knows about each slot: its tokens, its blocks and how it samples."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from despina.engine.steps import Arrival, Changes, Rules
from despina.kernels.interface import Int32Array
from despina.kernels.sampling import SETTINGS, SETTINGS_WORDS, SamplingState
from despina.models.group import Group
from despina.protocol.generation import EngineInfo

_PROMPT_LEN = dict(SETTINGS.fields or {})["prompt_len"][1] // 4  # Its word in a slot's settings.


class DeviceSlotState:
    """The tables share one buffer, so that any changes take one upload and one kernel."""

    def __init__(self, info: EngineInfo, num_groups: int, device: torch.device) -> None:
        count, self._vocab_size, self._device = info.max_batch_size, info.vocab_size, device
        # A multiple of 16 bytes, so that each group's table needs the same compiled kernels.
        blocks = -(-info.max_seq_len // (4 * info.block_size)) * 4
        sizes = [count * x for x in (*[blocks] * num_groups, SETTINGS_WORDS, info.max_seq_len, 1)]
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        *self.block_tables, settings, self.tokens, self.adapters = (
            part.view(count, -1) for part in self._words.split(sizes)
        )
        self.sampling = SamplingState(settings, [None] * count)
        self.host_settings = np.zeros(count, SETTINGS)
        self.prompt_lens = settings[:, _PROMPT_LEN]
        # [(row, position), slot + 1] of the newest token that was kept when drafts were verified.
        # Padding writes zeros to the first column.
        self.outcomes = torch.zeros(2, count + 1, dtype=torch.int32, device=device)

    def outcome_indices(self, field: int, slots: Int32Array) -> Int32Array:
        return field * self.outcomes.shape[1] + slots + 1

    def agree(self, group: Group, slots: Tensor, positions: Tensor, token_ids: Tensor) -> None:
        """Every rank has sampled from the same logits. Rank 0 settles a difference in rounding."""
        group.broadcast(token_ids)
        self.tokens[slots, positions] = token_ids

    def apply(self, changes: Changes) -> None:
        runs: list[tuple[int, Int32Array | list[int]]] = []  # Where words go, and the words.
        stored = {key: upload(each.words, self._device) for key, each in changes.rules.items()}
        for arrival in changes.arrivals:
            rules = None if arrival.rules is None else changes.rules[arrival.rules]
            self.sampling.rules[arrival.slot] = (
                None if arrival.rules is None else stored[arrival.rules]
            )
            runs += [
                (_address(self.sampling.settings, arrival.slot), self._settings(arrival, rules)),
                (_address(self.tokens, arrival.slot), arrival.tokens),
                (_address(self.adapters, arrival.slot), [arrival.adapter]),
            ]
            for table, blocks in zip(self.block_tables, arrival.tables, strict=True):
                runs += [(_address(table, arrival.slot), blocks)] * bool(blocks)
        patches = [np.stack([np.arange(at, at + len(words)), words]) for at, words in runs]
        if changes.sampled:
            slots, positions, token_ids = changes.sampled
            starts = _address(self.tokens, 0) + slots.astype(np.int64) * self.tokens.shape[1]
            patches.append(np.stack([starts + positions, token_ids]))
        if changes.new_blocks:
            groups, slots, indices, blocks = np.array(changes.new_blocks).T
            count, width = self.block_tables[0].shape  # The tables come first in the buffer.
            patches.append(np.stack([(groups * count + slots) * width + indices, blocks]))
        if patches:
            addresses, words = upload(np.concatenate(patches, axis=1), self._device)
            self._words.index_copy_(0, addresses, words.int())

    def _settings(self, arrival: Arrival, rules: Rules | None) -> Int32Array:
        sampling, stored = arrival.sampling, self.sampling.rules[arrival.slot]
        fields = (
            sampling.temperature,
            sampling.top_k if sampling.top_k < self._vocab_size else 0,
            max(sampling.top_p, 1e-30),  # Any less would be 0 in fp32, and keep nothing.
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            arrival.prompt_len,
            arrival.seed,
            0 if stored is None else stored.data_ptr(),
            rules.num_rules if rules else 0,
            rules.longest_prefix if rules else 0,
        )
        self.host_settings[arrival.slot] = fields
        return np.array([fields], SETTINGS).view(np.int32)


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Without waiting for the steps that are queued on the device."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _address(table: Tensor, slot: int) -> int:
    return int(table.storage_offset()) + slot * table.shape[1]
