import pytest
from checkpoints import small_qwen


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A small model whose streams can last for minutes."""
    return small_qwen(tmp_path_factory.mktemp("endless"), max_position_embeddings=100000)
