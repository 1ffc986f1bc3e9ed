"""Log-probabilities from a step's logits."""

from dataclasses import dataclass

from torch import Tensor

from despina.generation import Logprob


@dataclass(frozen=True, slots=True)
class Logprobs:
    """For some rows, on their way to the host. Read them once the step has ended."""

    values: Tensor  # [rows]
    top_values: Tensor  # [rows, most alternatives]
    top_ids: Tensor

    def read(self, top_counts: list[int]) -> list[Logprob]:
        columns = self.values.tolist(), self.top_ids.tolist(), self.top_values.tolist(), top_counts
        return [
            Logprob(value, list(zip(ids[:count], values[:count], strict=True)))
            for value, ids, values, count in zip(*columns, strict=True)
        ]


def pick_logprobs(table: Tensor, token_ids: Tensor, top_count: int) -> Logprobs:
    """`table` is [rows, vocabulary], after log-softmax."""
    values = table.gather(1, token_ids.long()[:, None])[:, 0]
    top = table.topk(min(top_count, table.shape[1]))
    return Logprobs(*(each.to("cpu", non_blocking=True) for each in (values, *top)))
