"""Fixtures that all tests share. Each starts once in each of pytest's workers, when first asked."""

import gc
import os
import secrets

import pytest
from checkpoints import SMOLLM, tiny_chat_checkpoint
from servers import running_server

if "PYTEST_XDIST_WORKER" in os.environ:  # Teams of threads that share cores spin on each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # The GPU kernels then run, slowly, on the CPU.

# With so small a step budget, any longer prompt is read in chunks.
SHARED_FLAGS = "--max-seq-len=2048", "--max-num-tokens=128"

# The folders with the longest files go first, so that no worker is left alone with one at the end.
# The kernels' tests also fill Numba's cache, or else all ranks of a cluster would compile at once.
SLOWEST_FIRST = ["kernels", "cluster", "operation", "repository", "tests", "server", "features"]


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return tiny_chat_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_server(tiny_checkpoint):
    """The first choice: it chats, quickly, and its answers are nonsense."""
    with running_server(tiny_checkpoint, *SHARED_FLAGS) as running:
        yield running


@pytest.fixture(scope="session")
def smollm_server():
    """For tests that need an answer to make sense, or a stream to be slow."""
    with running_server(SMOLLM, *SHARED_FLAGS) as running:
        yield running


@pytest.fixture(scope="session", autouse=True)
def cluster_secret_of_its_own():
    os.environ.setdefault("DESPINA_CLUSTER_SECRET", secrets.token_hex())


@pytest.fixture(autouse=True)
def gpu_memory_given_back(request):
    """The workers share one GPU."""
    yield
    if request.node.get_closest_marker("gpu"):
        gc.collect()
        torch.cuda.empty_cache()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports leave many objects, which the collector would walk again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        places = {folder: place for place, folder in enumerate(SLOWEST_FIRST)}
        items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
