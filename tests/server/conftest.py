import pytest
from checkpoints import SMOLLM
from clients import text
from expected import CAPITAL
from servers import running_server


@pytest.fixture(scope="session")
def shared_server():
    """SmolLM2 in fp32. Its small step budget has any longer prompt read in chunks."""
    flags = ["--dtype", "float32", "--max-seq-len", "2048", "--max-num-tokens", "128"]
    with running_server(SMOLLM, *flags) as running:
        yield running


@pytest.fixture
def server(shared_server):
    """Whatever a test does, the server must still answer afterwards, and hold nothing."""
    yield shared_server
    assert text(shared_server, "generate", CAPITAL, 2) == " Paris."
    shared_server.wait_until_idle()
