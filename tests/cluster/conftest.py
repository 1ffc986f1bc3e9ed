import pytest
from checkpoints import small_qwen
from servers import running_server


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Its feed-forward divides evenly by neither 2 nor 4."""
    sizes = {"intermediate_size": 99, "max_position_embeddings": 8192}
    return small_qwen(tmp_path_factory.mktemp("qwen"), **sizes)


@pytest.fixture(scope="session")
def single(qwen):
    with running_server(qwen) as server:
        yield server
