"""python -m despina.engine CHECKPOINT SETTINGS_JSON DESCRIPTOR..., as `spawn_engine` runs it."""

import os
import socket
import sys
import threading
from pathlib import Path

import msgspec

from despina.settings import EngineSettings


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever written, so this returns when the pipe closes.
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from despina.engine.service import Service  # Takes seconds, and the parent may die meanwhile.

    checkpoint, settings, *descriptors = sys.argv[1:]
    service = Service([socket.socket(fileno=int(each)) for each in descriptors])
    service.run(Path(checkpoint), msgspec.json.decode(settings, type=EngineSettings))


main()
