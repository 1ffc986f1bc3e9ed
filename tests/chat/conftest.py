import pytest
from scripted import scripted_server


@pytest.fixture(scope="session")
def shared_scripted_server():
    with scripted_server() as running:
        yield running


@pytest.fixture
def server(shared_scripted_server):
    shared_scripted_server.replies.clear()
    shared_scripted_server.requests.clear()
    shared_scripted_server.cached_tokens = 0
    return shared_scripted_server
