"""python -m despina.engine SPEC_JSON SUPERVISOR LISTENER, as `cluster.launch.processes` runs it."""

import gc
import logging
import os
import socket
import sys
import threading

import msgspec

from despina.protocol.messages import RankSpec
from despina.system.stacks import write_stacks_when_asked


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever written, so this returns when the pipe closes.
    os._exit(0)


def main() -> None:
    write_stacks_when_asked()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # This import takes seconds, in which the parent may die. It makes next to no garbage.
    gc.disable()
    from despina.engine.rank.process import RankProcess

    gc.freeze()
    gc.enable()
    spec, *descriptors = sys.argv[1:]
    supervisor, listener = (socket.socket(fileno=int(each)) for each in descriptors)
    try:
        RankProcess(msgspec.json.decode(spec, type=RankSpec), supervisor, listener).run()
    except Exception:
        logging.getLogger("despina").exception("The engine has failed.")
    os._exit(0)  # A group that has lost a rank may never shut down.


main()
