"""The stacks that a hung process leaves in the log."""

import subprocess
import sys

import psutil
import pytest
from servers import wait_until

from despina.system.stacks import ask_for_stacks

SPINNING = """
import threading
from despina.system.stacks import write_stacks_when_asked

def spin():
    print(flush=True)
    while True:
        pass

write_stacks_when_asked()
for _ in range(8):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
spin()
"""


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def spinning(log):
    with (
        log.open("ab") as errors,
        psutil.Popen([sys.executable, "-c", SPINNING], stdout=subprocess.PIPE, stderr=errors) as it,
    ):
        it.stdout.readline()
        yield it
        it.kill()


def test_the_main_thread_of_a_stopped_process_writes_them(spinning, log):
    """Which thread wakes first is a matter of chance, hence the rounds."""
    for _ in range(30):
        log.write_text("")
        spinning.suspend()
        wait_until(lambda: spinning.status() == psutil.STATUS_STOPPED)
        ask_for_stacks(spinning.pid)
        wait_until(lambda: "in <module>" in log.read_text())
        (writer,) = (each for each in log.read_text().split("\n\n") if "Current thread" in each)
        assert "in spin" in writer
