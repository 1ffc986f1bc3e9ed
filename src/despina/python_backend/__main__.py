"""The fork server, from which model processes start with NumPy already loaded.

python -m despina.python_backend DESCRIPTOR. Each packet on that socket gets a number in reply:
"fork", with a process's sockets attached, gets its pid, or 0 if there is none; "end PID" kills it
and gets its exit code.
"""

import ctypes
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress

import numpy as np

from despina.python_backend.link import Link
from despina.python_backend.worker import Worker
from despina.system.stacks import write_stacks_when_asked

_SET_PARENT_DEATH_SIGNAL = 1


def _become_model(descriptors: list[int]) -> None:
    os.setpgid(0, 0)  # So that whatever the model starts ends with it.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    np.random.seed()  # `random` reseeds itself after a fork.
    write_stacks_when_asked()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sockets = [socket.socket(fileno=each) for each in descriptors]
    for each in sockets:
        each.set_inheritable(False)
        # A child of the model's that kept them open would hide the model's death.
        os.register_at_fork(after_in_child=each.close)
    Worker(Link(sockets)).run()


def _fork(server: socket.socket, descriptors: list[int]) -> int:
    pid = None
    try:
        pid = os.fork()
    except OSError:  # If this process ended, so would every model.
        traceback.print_exc()
    if pid != 0:
        for each in descriptors:
            os.close(each)
        return pid or 0
    status = 1
    try:
        server.close()
        _become_model(descriptors)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _end(pid: int) -> int:
    """No other process can reuse its pid until it is reaped here."""
    os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    server, children = socket.socket(fileno=int(sys.argv[1])), set()
    with suppress(ConnectionError):
        while True:
            packet, descriptors, _, _ = socket.recv_fds(server, 64, 4)
            if not packet:
                break
            if packet == b"fork":
                if number := _fork(server, descriptors):
                    children.add(number)
            else:
                children.remove(pid := int(packet.split()[1]))
                number = _end(pid)
            server.send(b"%d" % number)
    for pid in children:
        _end(pid)


main()
