"""Log-probabilities from a step's logits."""

import math
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from despina.engine.execute.slot_state import DeviceSlotState, upload
from despina.engine.steps import Step
from despina.kernels.reference import edit_logits
from despina.kernels.sampling import LOGIT_LIMIT
from despina.protocol.generation import Logprob


@dataclass(frozen=True, slots=True)
class Logprobs:
    """For some rows, on their way to the host. Read them once the step has ended."""

    values: Tensor  # [rows]
    top_values: Tensor  # [rows, most alternatives]
    top_ids: Tensor
    logits: Tensor | None

    def read(self) -> list[Logprob]:
        columns = self.values.tolist(), self.top_ids.tolist(), self.top_values.tolist()
        logprobs = [
            Logprob(value, list(zip(ids, values, strict=True)))
            for value, ids, values in zip(*columns, strict=True)
        ]
        for logprob, row in zip(logprobs, () if self.logits is None else self.logits, strict=False):
            logprob.logits = row.numpy().tobytes()
        return logprobs


def log_softmax(logits: Tensor) -> Tensor:
    """On a GPU, the order of a row's sum depends on its alignment. So all are given the same."""
    if padding := -logits.shape[1] % 4:
        return F.pad(logits, (0, padding), value=-math.inf).log_softmax(-1)[:, :-padding]
    return logits.log_softmax(-1)


def pick_logprobs(table: Tensor, token_ids: Tensor, top: int, logits: Tensor | None) -> Logprobs:
    """`table` is [rows, vocabulary], after log-softmax."""
    values = table.gather(1, token_ids.long()[:, None])[:, 0]
    best = table.topk(min(top, table.shape[1]))
    values, top_values, top_ids = (each.to("cpu", non_blocking=True) for each in (values, *best))
    return Logprobs(values, top_values, top_ids, None if logits is None else logits.cpu())


class Reporting:
    """A step's reports. It is made before the tokens are sampled, and `pick` comes after."""

    def __init__(self, step: Step, logits: Tensor, slots: DeviceSlotState) -> None:
        self._reports = reports = sorted(step.reports, key=lambda each: not each.logits)
        self._samples = upload(np.array([each.sample for each in reports]), logits.device)
        rows, with_logits = logits[self._samples], sum(each.logits for each in reports)
        self._table = log_softmax(rows)
        self._logits = rows[:with_logits] if with_logits else None
        for row, report in enumerate(reports):
            if report.edited:
                slot, start, count = (int(x[step.sampled[report.sample]]) for x in step.spans)
                history, rules = slots.tokens[slot, : start + count], slots.sampling.rules[slot]
                scores = self._table[row].nan_to_num_(-LOGIT_LIMIT)
                edit_logits(scores, history, slots.host_settings[slot], rules)

    def pick(self, token_ids: Tensor) -> None:
        top = max(each.top for each in self._reports)
        self._picked = pick_logprobs(self._table, token_ids[self._samples], top, self._logits)
        del self._table

    def read(self) -> dict[int, Logprob]:
        logprobs = self._picked.read()
        for report, logprob in zip(self._reports, logprobs, strict=True):
            del logprob.top[report.top :]
        return {report.sample: x for report, x in zip(self._reports, logprobs, strict=True)}
