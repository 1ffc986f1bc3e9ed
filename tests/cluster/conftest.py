import pytest
from checkpoints import random_checkpoint, write_bpe_tokenizer
from servers import running_server


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Its vocabulary and feed-forward divide evenly by no number of ranks."""
    sizes = {"vocab_size": 323, "intermediate_size": 99, "max_position_embeddings": 8192}
    folder = random_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen2", **sizes)
    write_bpe_tokenizer(folder, 323)
    return folder


@pytest.fixture(scope="session")
def single(qwen):
    with running_server(qwen) as server:
        yield server
