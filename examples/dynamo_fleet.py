"""Starts Dynamo's front end and two despina workers on this machine. Ctrl-C stops them.

    python examples/dynamo_fleet.py MODEL [--disaggregated] [--port 8000] [WORKERS' FLAGS]

They find each other through a folder, so they need neither etcd nor NATS.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile

parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
parser.add_argument("model")
parser.add_argument("--disaggregated", action="store_true", help="one prefills, and one decodes")
parser.add_argument("--port", default="8000")
given, flags = parser.parse_known_args()

front_end = ["dynamo.frontend", "--http-host=127.0.0.1", f"--http-port={given.port}"]
front_end += ["--router-mode=kv", "--migration-limit=1"]
workers = [
    ["despina", "dynamo", given.model, f"--disaggregation-mode={role}", *flags]
    for role in (("prefill", "decode") if given.disaggregated else ("agg", "agg"))
]
hosts = "DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST"

with tempfile.TemporaryDirectory() as folder:
    os.environ |= dict.fromkeys(hosts, "127.0.0.1")
    os.environ |= {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": folder}
    os.environ.setdefault("OMP_NUM_THREADS", str(max(os.cpu_count() // len(workers), 1)))
    processes = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", *command],
            env={"CUDA_VISIBLE_DEVICES": str(gpu)} | os.environ,
            process_group=0,
        )
        for gpu, command in [*enumerate(workers), ("", front_end)]
    ]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        processes[-1].wait()
    except KeyboardInterrupt:
        pass
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
