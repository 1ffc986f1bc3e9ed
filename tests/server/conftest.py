import pytest
from checkpoints import SMOLLM
from servers import running_server


@pytest.fixture(scope="session")
def server():
    """SmolLM2 in fp32. Its small step budget has any longer prompt read in chunks."""
    flags = ["--dtype", "float32", "--max-seq-len", "2048", "--max-num-tokens", "128"]
    with running_server(SMOLLM, *flags) as running:
        yield running
