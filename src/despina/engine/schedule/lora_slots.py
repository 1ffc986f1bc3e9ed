"""Which adapters are on the device, and in which columns of the LoRA weights. Plain data."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count

from despina.engine.steps import AdapterLoad
from despina.protocol.attachments import Adapter

_KEPT_COLUMNS = 128  # Idle adapters stay while all fit in these. More columns slow every user.


@dataclass
class _Resident:
    number: int
    columns: list[int]
    users: int = 0


class LoraSlots:
    def __init__(self, num_columns: int) -> None:
        self._num_columns, self._numbers = num_columns, count(1)
        self._free = list(range(num_columns))  # Ascending.
        self._residents: OrderedDict[bytes, _Resident] = OrderedDict()  # Least recent first.
        self.users = 0

    def has_room(self, adapter: Adapter | None) -> bool:
        if not adapter or adapter.digest in self._residents:
            return True
        busy = sum(len(each.columns) for each in self._residents.values() if each.users)
        return busy + adapter.rank <= self._num_columns

    def take(self, adapter: Adapter | None, loads: list[AdapterLoad]) -> int:
        """Its number. It has room."""
        if not adapter:
            return 0
        if adapter.digest not in self._residents:
            self._evict_for(adapter.rank)
            columns, self._free = self._free[: adapter.rank], self._free[adapter.rank :]
            self._residents[adapter.digest] = _Resident(number := next(self._numbers), columns)
            loads.append(AdapterLoad(number, columns, adapter))
        self._residents.move_to_end(adapter.digest)
        self._count(adapter, 1)
        return self._residents[adapter.digest].number

    def release(self, adapter: Adapter | None) -> None:
        if adapter:
            self._count(adapter, -1)

    def _count(self, adapter: Adapter, change: int) -> None:
        self._residents[adapter.digest].users += change
        self.users += change

    def _evict_for(self, rank: int) -> None:
        wanted = rank + max(self._num_columns - _KEPT_COLUMNS, 0)
        for digest in [digest for digest, each in self._residents.items() if not each.users]:
            if len(self._free) < wanted:
                self._free = sorted(self._free + self._residents.pop(digest).columns)
