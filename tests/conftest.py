import os
import secrets

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # Teams of threads that share cores spin on each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # The GPU kernels then run, slowly, on the CPU.


@pytest.fixture(scope="session", autouse=True)
def cluster_secret_of_its_own():
    os.environ.setdefault("DESPINA_CLUSTER_SECRET", secrets.token_hex())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
