"""Having a hung process write its threads' stacks to standard error."""

import ctypes
import faulthandler
import os
import platform
import signal
from contextlib import suppress

# By number, since glibc has no function for it before 2.30.
_TGKILL = {"x86_64": 234, "aarch64": 131}.get(platform.machine())


def write_stacks_when_asked() -> None:
    """Also on a crash. It needs no GIL, so it works however the process hangs."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)


def ask_for_stacks(pid: int) -> None:
    """It wakes a process that was stopped, and does not wait for the writing."""
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)
        # Signal the main thread. Any other thread would read the main one's frames as they change,
        # and stop short or crash.
        if _TGKILL:
            ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_TGKILL, pid, pid, signal.SIGUSR1)))
        else:
            os.kill(pid, signal.SIGUSR1)
