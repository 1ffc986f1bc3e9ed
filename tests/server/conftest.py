import pytest
from clients import text
from expected import CAPITAL


@pytest.fixture
def server(smollm_server):
    """Whatever a test does, the server must still answer afterwards, and hold nothing."""
    yield smollm_server
    assert text(smollm_server, "generate", CAPITAL, 2) == " Paris."
    smollm_server.wait_until_idle()


@pytest.fixture
def tiny(tiny_server):
    """The same for the tiny model, whose answer is whatever it was before."""
    before = text(tiny_server, "generate", CAPITAL, 2)
    yield tiny_server
    assert text(tiny_server, "generate", CAPITAL, 2) == before
    tiny_server.wait_until_idle()
