"""What a sharded model asks of the ranks that hold it."""

from torch import Tensor


class Group:
    """A lone rank. All ranks of a larger group make the same calls in the same order.

    A rank is in two groups: with the others of its stage, and with its like in the other stages.
    """

    rank, size = 0, 1
    alone = True
    capturable = True
    sums_in_order = False  # Whether it must. A ring's order depends on a row's place in the batch.

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum, with the same bits on every rank. `part` may be overwritten."""
        return part

    def all_gather(self, part: Tensor) -> Tensor:
        """[rank, ...]"""
        return part[None]

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0."""

    def least(self, number: int) -> int:
        return number

    def most(self, number: int) -> int:
        return -self.least(-number)

    def send(self, tensor: Tensor) -> None:
        """To the next rank. The tensor may then be overwritten."""

    def receive(self, tensor: Tensor) -> None:
        """From the previous rank."""
