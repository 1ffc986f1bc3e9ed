"""The suite that real Triton passes."""

import os
import subprocess
import sys

from repositories import CONFORMANCE
from servers import running_triton


def test_all_cases_pass():
    flags = "--model-control-mode=explicit", "--load-model=*", "--allow-client-shm=true"
    with running_triton(CONFORMANCE / "models", *flags) as server:
        addresses = {f"KSERVE_{x.upper()}": getattr(server, x) for x in ("http", "grpc", "metrics")}
        run = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"],
            cwd=CONFORMANCE,
            env=os.environ | addresses,
            capture_output=True,
            text=True,
        )
    assert run.returncode == 0 and "73 passed" in run.stdout, run.stdout
