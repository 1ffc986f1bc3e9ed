"""One end of a connection by NIXL, which uses RDMA where there is any.

Its own progress thread would spin on a core for ever, so there is none: both ends drive it, and
only during a transfer. Each connection has its own agents, so that closing it stops all writes.
"""

import logging
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from despina.engine.cache.handoff.memory import Addresses, CacheMemory
from despina.engine.cache.handoff.wire import NixlAgent


class Agent:
    """Whatever goes wrong is an `OSError`."""

    def __init__(self, memory: CacheMemory) -> None:
        self._memory = memory
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        try:
            import nixl

            logging.getLogger("nixl").setLevel(logging.ERROR)
            config = nixl.nixl_agent_config(enable_prog_thread=False)
            self._agent: Any = nixl.nixl_agent(secrets.token_hex(8), config)
            region = memory.address, memory.cache.nbytes, memory.gpu or 0, ""
            self._agent.register_memory([region], _kind(memory.gpu))
        except Exception as error:  # Its exceptions have no common base.
            raise OSError(f"NIXL cannot be used ({error}); pip install 'despina[nixl]'") from None

    def close(self) -> None:
        self._agent = None

    def introduction(self) -> NixlAgent:
        return NixlAgent(self._agent.get_agent_metadata(), self._memory.address, self._memory.gpu)

    def drive(self, until: Callable[[], object]) -> None:
        while not until():
            self._agent.get_new_notifs()
            os.sched_yield()

    def meet(self, other: NixlAgent) -> None:
        try:
            self._other, self._other_name = other, self._agent.add_remote_agent(other.metadata)
        except Exception as error:
            raise OSError(f"NIXL cannot connect ({error})") from None

    def read(self, offsets: Addresses, targets: Addresses, size: int, timeout_s: float) -> None:
        agent, deadline = self._agent, time.monotonic() + timeout_s
        try:
            ours = self._listed(targets, size, self._memory.gpu)
            theirs = self._listed(self._other.address + offsets, size, self._other.gpu)
            transfer = agent.initialize_xfer("READ", ours, theirs, self._other_name)
            try:
                state = agent.transfer(transfer)
                while state == "PROC" and time.monotonic() < deadline:
                    os.sched_yield()
                    state = agent.check_xfer_state(transfer)
            finally:
                transfer.release()
        except Exception as error:
            state = str(error)
        if state != "DONE":
            raise OSError(f"NIXL's transfer {'stalled' if state == 'PROC' else f'failed: {state}'}")

    def _listed(self, starts: Addresses, size: int, gpu: int | None) -> Any:
        columns = np.broadcast_arrays(starts, size, gpu or 0)
        return self._agent.get_xfer_descs(np.stack(columns, 1).astype(np.uint64), _kind(gpu))


def _kind(gpu: int | None) -> str:
    return "DRAM" if gpu is None else "VRAM"
