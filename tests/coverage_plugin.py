"""Loaded into every process under `make coverage`.

A server ends its engines and Python models with SIGKILL, which would lose what they have measured.
So a child is first asked to save that, and then to kill itself.
"""

import os
import signal
import time
from contextlib import suppress

import coverage

SAVE_TIMEOUT_S = 2  # A hung process never answers.
plain_kill = os.kill


def save_and_die(*_):
    if measuring := coverage.Coverage.current():
        measuring.save()
    plain_kill(os.getpid(), signal.SIGKILL)


def has_ended(child):
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)


def kill_after_saving(pid, number):
    with suppress(ChildProcessError):
        if number == signal.SIGKILL and not has_ended(pid):
            plain_kill(pid, signal.SIGUSR2)
            deadline = time.monotonic() + SAVE_TIMEOUT_S
            while not has_ended(pid) and time.monotonic() < deadline:
                time.sleep(0.01)
    plain_kill(pid, number)


def coverage_init(registry, options):
    signal.signal(signal.SIGUSR2, save_and_die)
    os.kill = kill_after_saving
